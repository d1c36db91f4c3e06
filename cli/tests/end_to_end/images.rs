//! Container images that forge makes and pushes. Skopeo and Buildah say what is in them.

mod composing;
mod dockerfiles;
mod pushing;

use serde_json::{Value, json};

use crate::workspace::Workspace;

/// Gives Buildah a store of the test's own, and a way to run commands that needs no container runtime.
fn builder_variables(workspace: &Workspace) -> [(&'static str, String); 2] {
    let home = workspace.home.path().display();
    let folders = json!([format!("{home}/storage"), format!("{home}/run")]);
    let settings = format!("[storage]\ndriver = 'vfs'\ngraphroot = {}\nrunroot = {}\n", folders[0], folders[1]);
    workspace.write("../storage.conf", &settings);
    [("CONTAINERS_STORAGE_CONF", format!("{home}/storage.conf")), ("BUILDAH_ISOLATION", "chroot".into())]
}

/// Has Buildah pull `image`, and gives what `command` prints in it.
fn run_in(workspace: &Workspace, image: &str, command: &str) -> String {
    let variables = builder_variables(workspace).map(|(name, value)| format!("export {name}='{value}'")).join("\n");
    let command = shlex::try_quote(command).unwrap();
    workspace
        .shell(&format!("{variables}\nbuildah run $(buildah from -q --tls-verify=false {image}) -- sh -ec {command}"))
}

fn inspect(workspace: &Workspace, flags: &str, image: &str) -> Value {
    serde_json::from_str(&workspace.shell(&format!("skopeo inspect --tls-verify=false {flags} {image}"))).unwrap()
}
