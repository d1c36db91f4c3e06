//! The smallest root filesystem that runs a genrule, made of this machine's own programs.

use crate::workspace::Workspace;

const PROGRAMS: &str = "bash sh cat cp env find id ls mkdir rm sleep sort touch xargs";

/// Writes it to `folder`, with nothing outside `usr`.
pub fn write(workspace: &Workspace, folder: &str) {
    workspace.shell(&format!(
        "mkdir -p {folder}/usr/bin
        for name in {PROGRAMS}; do
          cp /usr/bin/$name {folder}/usr/bin
          for library in $(ldd /usr/bin/$name | grep -o '/[^ ]*'); do cp -n $library $(mkdir -p {folder}/usr$(dirname ${{library#/usr}}); echo {folder}/usr${{library#/usr}}) || true; done
        done"
    ));
}

/// Writes it as the layer `base.tar` of an image.
pub fn write_layer(workspace: &Workspace) {
    write(workspace, "../base");
    workspace.shell("cd ../base; for name in bin lib lib64; do ln -s usr/$name .; done; tar -cf ../base.tar .; cd -; mv ../base.tar .");
}

/// A workspace with the toolchain `//:tiny`, and with these lines in its BUILD file.
pub fn workspace(lines: &str, files: &[(&str, &str)]) -> Workspace {
    let workspace = Workspace::new(files);
    write_layer(&workspace);
    workspace.write("config.json", r#"{"config": {"Env": ["FROM_IMAGE=yes", "PATH=/usr/local/bin:/usr/bin"]}}"#);
    workspace.write("manifest.json", r#"[{"Config": "config.json", "Layers": ["base.tar"]}]"#);
    workspace.shell("tar --remove-files -cf saved.tar manifest.json config.json base.tar");
    workspace.write("BUILD.forge", &format!("oci_toolchain(name = 'tiny', image = 'saved.tar')\n{lines}"));
    workspace
}
