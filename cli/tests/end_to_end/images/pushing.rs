//! `oci_push`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{inspect, run_in};
use crate::http::Server;
use crate::oci::Registry;
use crate::tiny_root;
use crate::workspace::Workspace;

const RULES: &str = "registry = param('registry')
dockerfile_toolchain(name = 'base')
oci_image(name = 'app', base = ':base', layers = ['layer'])
sh_test(name = 'check', src = 'check.sh', toolchain = ':app')
oci_push(name = 'push', image = ':app', repository = registry + '/team/app', tags = ['latest', '$(GIT_COMMIT)'], after = [':check'])";

fn workspace(registry: &str) -> Workspace {
    let files = [
        ("Dockerfile", "FROM scratch\nADD base.tar /\n"),
        ("check.sh", "[ $(cat /version) != bad ]"),
        ("layer/version", "1"),
    ];
    let workspace = Workspace::new(&files);
    workspace.write("BUILD.forge", &RULES.replace("param('registry')", &format!("'{registry}'")));
    tiny_root::write_layer(&workspace);
    workspace.commit();
    let mut command = workspace.command("build :base");
    workspace.run(command.envs(super::builder_variables(&workspace))).exits(0);
    workspace
}

fn digest_of(workspace: &Workspace, image: &str) -> Value {
    inspect(workspace, "", &format!("docker://{image}"))["Digest"].clone()
}

#[test]
fn a_tag_moves_only_after_the_tests_and_only_new_layers_are_sent() {
    let home = Workspace::new(&[]);
    let registry = Registry::open(&home);
    let (workspace, app) = (workspace(&registry.host), format!("{}/team/app", registry.host));
    let pushed = workspace.forge("run :push");
    let first = digest_of(&workspace, &app);
    pushed.says("sent 2 of 2 layers").prints(&format!("{app}@{}\n", first.as_str().unwrap()));
    assert_eq!(digest_of(&workspace, &format!("{app}:{}", workspace.shell("git rev-parse HEAD").trim())), first);
    assert_eq!(run_in(&workspace, &app, "cat /version"), "1");

    workspace.write("layer/version", "bad");
    workspace.forge("run :push").exits(3);
    workspace.write("layer/version", "2");
    workspace.forge("build :push").exits(0);
    workspace.forge("run :push --offline").exits(2).says("offline");
    assert_eq!(digest_of(&workspace, &app), first);

    workspace.forge("run :push").exits(0).says("sent 1 of 2 layers");
    assert_ne!(digest_of(&workspace, &app), first);
    workspace.write("layer/version", "1");
    assert!(!workspace.forge("run :push").exits(0).stderr.contains("sent"));
    assert_eq!(digest_of(&workspace, &app), first);
}

#[test]
fn a_registrys_own_image_is_promoted_with_its_digest_and_lends_its_layers() {
    let home = Workspace::new(&[]);
    let registry = Registry::open(&home);
    let (workspace, host) = (workspace(&registry.host), &registry.host);
    workspace.forge("build :app").exits(0);
    workspace.shell(&format!(
        "skopeo copy -q --format v2s2 --dest-tls-verify=false oci:forge-out/app/image docker://{host}/ci:nightly"
    ));
    let rules = format!(
        "oci_toolchain(name = 'nightly', image = '{host}/ci:nightly')
oci_push(name = 'promote', image = ':nightly', repository = '{host}/ci', tags = ['stable'])
oci_image(name = 'app', base = ':nightly', layers = ['layer'])
oci_push(name = 'push', image = ':app', repository = '{host}/other', tags = ['latest'])"
    );
    workspace.write("BUILD.forge", &rules);
    workspace.write("layer/more", "more");
    assert!(!workspace.forge("run :promote").exits(0).stderr.contains("sent"));
    assert_eq!(
        digest_of(&workspace, &format!("{host}/ci:stable")),
        digest_of(&workspace, &format!("{host}/ci:nightly"))
    );
    workspace.forge("run :push").exits(0).says("sent 1 of 3 layers");
    assert_eq!(run_in(&workspace, &format!("{host}/other"), "cat /version /more"), "1more");
}

#[test]
fn a_push_that_breaks_off_moves_no_tag_and_a_lost_layer_is_made_again() {
    let home = Workspace::new(&[]);
    let registry = Registry::open(&home);
    let (workspace, app) = (workspace(&registry.host), format!("{}/team/app", registry.host));
    workspace.forge("run :push").exits(0);
    let first = digest_of(&workspace, &app);
    workspace.write("layer/version", "2");
    // The registry can then start no upload, and still takes manifests.
    let uploads = "../registry/docker/registry/v2/repositories/team/app/_uploads";
    home.shell(&format!("rm -rf {uploads}; touch {uploads}"));
    workspace.forge("run :push").exits(5).says(&format!("{} refuses the file", registry.host)).says("run it again");
    assert_eq!(digest_of(&workspace, &app), first);

    home.shell(&format!("rm {uploads}"));
    workspace.shell("grep -rlZF '\"created_by\":\"forge\"' ../the*/v1/blobs | xargs -0 rm");
    workspace.forge("run :push").exits(0);
    assert_eq!(run_in(&workspace, &app, "cat /version"), "2");
}

#[test]
fn a_push_logs_in_and_a_refusal_names_the_registry_and_the_cure() {
    let (home, tokens) = (Workspace::new(&[]), Server::start());
    let registry = Registry::start(&home, &tokens, "team/app");
    let workspace = workspace(&registry.host);
    let login = BASE64_STANDARD.encode("n:sesame");
    tokens.state.lock().unwrap().needs_authorization = Some(format!("Basic {login}"));
    workspace.forge("run :push").exits(5).says("docker login");
    workspace.write("../.docker/config.json", &json!({"auths": {&registry.host: {"auth": login}}}).to_string());
    workspace.forge("run :push").exits(0);
    assert!(tokens.state.lock().unwrap().requests.last().unwrap().contains("team%2Fapp%3Apull%2Cpush"));
    workspace.replace("BUILD.forge", "/team/app", "/team/other");
    workspace.forge("run :push").exits(2).says(&format!("{} refuses", registry.host)).says("one who may push");
}

#[test]
fn a_wrong_destination_is_refused_before_anything_is_built() {
    for (attributes, cause) in [
        ("repository = 'localhost:1/app:1', tags = ['a']", "is not the name of a repository"),
        ("repository = 'localhost:1/app', tags = ['feature/x']", "`feature/x` cannot be the tag"),
        ("repository = 'localhost:1/app'", "a push needs a tag"),
        ("repository = 'localhost:99999/app', tags = ['a']", "is not the name of a repository"),
        ("repository = 'localhost:1/app', tags = ['a'], after = ['forge.toml']", "is no test and builds nothing"),
    ] {
        let workspace = tiny_root::workspace(&format!("oci_push(name = 'push', image = ':tiny', {attributes})"), &[]);
        workspace.forge("run :push").exits(2).says(cause);
    }
}
