//! `oci_image`.

use serde_json::json;

use super::{inspect, run_in};
use crate::tiny_root;
use crate::workspace::Workspace;

const IMAGE: &str = "oci:forge-out/app/image";

/// The image `:app` has an install tree and a package, on a base that `setup` has changed.
fn workspace() -> Workspace {
    let rules = "cmake_project(name = 'p')
cmake_install(name = 'install', project = ':p')
toolchain(name = 'changed', base = ':tiny', env = {'OF_THE_TOOLCHAIN': '1'}, setup = 'rm /usr/bin/sleep; echo b:x:7:7::/:/bin/sh >> /etc/passwd')
oci_image(name = 'app', base = ':changed', layers = [':install', 'data.deb'], env = {'PATH': '/opt/bin:$PATH', 'FROM_IMAGE': None},
          entrypoint = ['app', '-v'], labels = {'team': 'gpu'})";
    let lists = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_executable(app app.c)\ninstall(TARGETS app)
        install(FILES app.c DESTINATION share PERMISSIONS OWNER_READ)";
    let source = "int puts(const char *); int main() { puts(\"it runs\"); }";
    let workspace = tiny_root::workspace(rules, &[("CMakeLists.txt", lists), ("app.c", source)]);
    workspace.write(
        "../package/DEBIAN/control",
        "Package: data\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n",
    );
    workspace.shell(
        "export SOURCE_DATE_EPOCH=1; cd ..; mkdir -p package/{lib,srv} top/{etc,srv,usr/lib} saved
        echo old > top/usr/lib/replaced; chmod 600 top/usr/lib/replaced; echo new > package/lib/replaced
        touch package/lib/secret package/srv/file; chmod 4750 package/lib/secret; dpkg-deb --root-owner-group -b package \"$OLDPWD\"/data.deb
        echo user:x:1000:1000::/home/user:/bin/sh > top/etc/passwd; chmod 2775 top/srv
        tar -xf \"$OLDPWD\"/saved.tar -C saved; tar -rf saved/base.tar -C top --owner 5 --group 6 --numeric-owner srv etc/passwd usr/lib/replaced
        echo '{\"os\": \"linux\", \"architecture\": \"amd64\", \"config\": {\"Cmd\": [\"sh\"], \"Env\": [\"FROM_IMAGE=yes\", \"PATH=/usr/local/bin:/usr/bin\"]},
          \"rootfs\": {\"type\": \"layers\", \"diff_ids\": [\"sha256:'$(sha256sum saved/base.tar | cut -c-64)'\"]}}' > saved/config.json
        tar -cf \"$OLDPWD\"/saved.tar -C saved --sort name --mtime @1 .",
    );
    workspace
}

#[test]
fn an_image_keeps_its_bases_layers_and_runs_what_was_added() {
    let workspace = workspace();
    workspace.forge("build :app").exits(0);
    let layers = inspect(&workspace, "", IMAGE)["Layers"].clone();
    assert_eq!(layers.as_array().unwrap().len(), 3);
    assert_eq!(layers[0], format!("sha256:{}", workspace.shell("sha256sum ../saved/base.tar | cut -c-64").trim()));
    let process = &inspect(&workspace, "--config", IMAGE)["config"];
    let variables = ["OF_THE_TOOLCHAIN=1", "PATH=/opt/bin:/usr/local/bin:/usr/bin"];
    assert_eq!(*process, json!({"Env": variables, "Entrypoint": ["app", "-v"], "Labels": {"team": "gpu"}}));

    let script = "app; test ! -e /usr/bin/sleep; test -L /lib; cat /etc/passwd
        find /srv /usr/lib/secret /usr/lib/replaced /usr/local/share/app.c /etc/passwd -maxdepth 0 -printf '%p %m %U:%G\\n'";
    let expected = "it runs\nuser:x:1000:1000::/home/user:/bin/sh\nb:x:7:7::/:/bin/sh\n\
        /srv 2775 5:6\n/usr/lib/secret 4750 0:0\n/usr/lib/replaced 644 0:0\n/usr/local/share/app.c 400 0:0\n/etc/passwd 644 5:6\n";
    assert_eq!(run_in(&workspace, IMAGE, script), expected);
}

#[test]
fn two_checkouts_with_empty_caches_give_the_same_image() {
    let (first, second) = (workspace(), Workspace::new(&[]));
    second.shell(&format!("umask 077; cp -r '{}'/* .", first.root.display()));
    first.forge("build :app").exits(0);
    second.forge("build :app").exits(0);
    assert_eq!(inspect(&first, "", IMAGE)["Digest"], inspect(&second, "", IMAGE)["Digest"]);
    second.replace("app.c", "it runs", "it walks");
    second.forge("build :app").exits(0);
    assert_ne!(inspect(&first, "", IMAGE)["Digest"], inspect(&second, "", IMAGE)["Digest"]);
}

#[test]
fn an_image_is_a_toolchain_and_a_base_and_the_machines_own_is_neither() {
    let workspace = workspace();
    workspace.append("BUILD.forge", "\noci_image(name = 'more', base = ':app', labels = {'more': 'yes'})");
    workspace.append("BUILD.forge", "\ngenrule(name = 'g', toolchain = ':more', outs = ['out'], cmd = 'app > $@')");
    assert_eq!(workspace.made(), "it runs\n");
    workspace.forge("build :app :more").exits(0);
    assert_eq!(inspect(&workspace, "", "oci:forge-out/more/image")["Layers"], inspect(&workspace, "", IMAGE)["Layers"]);
    workspace.replace("BUILD.forge", "base = ':app'", "base = 'host'");
    workspace.forge("build :more").exits(2).says("the machine's own toolchain cannot be an image");
}

#[test]
fn an_added_archive_is_in_the_image_whole_or_is_refused() {
    let workspace = workspace();
    workspace.append("BUILD.forge", "\noci_image(name = 'more', base = ':tiny', layers = ['more.tar'])");
    workspace.shell(
        "cd ..; mkdir -p more/{etc,tmp,run/app,usr/lib}; touch more/{tmp/a,run/app/b}; echo own > more/etc/nsswitch.conf
        cp top/usr/lib/replaced more/usr/lib; chmod 640 more/usr/lib/replaced
        tar -cf \"$OLDPWD\"/more.tar -C more --owner 7 --group 8 --numeric-owner .",
    );
    workspace.forge("build :more").exits(0);
    let script = "cat /etc/nsswitch.conf; find /tmp/a /run/app/b /usr/lib/replaced -printf '%p %m %U:%G\\n'";
    let expected = "own\n/tmp/a 644 7:8\n/run/app/b 644 7:8\n/usr/lib/replaced 640 7:8\n";
    assert_eq!(run_in(&workspace, "oci:forge-out/more/image", script), expected);

    workspace.shell("mkfifo ../more/pipe; tar -cf more.tar -C ../more .");
    workspace.forge("build :more").exits(1).says("/pipe in more.tar is a FIFO");
}
