//! `dockerfile_toolchain`.

use super::builder_variables;
use crate::servers::CacheServer;
use crate::workspace::{Outcome, Workspace};

const DOCKERFILE: &str = r#"FROM scratch AS base
ADD base.tar /
SHELL ["/bin/bash", "-c"]
ARG WORD
COPY data /data
RUN [[ $WORD ]] && echo $WORD > /word && cat /proc/sys/kernel/random/uuid > /built
ENV FROM_IMAGE=yes

FROM base AS other
RUN echo other > /word
"#;
const BUILT: &str = "image Dockerfile";

fn workspace() -> Workspace {
    let rules = "dockerfile_toolchain(name = 'ci', args = {'WORD': 'first'}, target = 'base')
genrule(name = 'g', toolchain = ':ci', outs = ['out'], cmd = '(cat /word; ls /data; echo $$FROM_IMAGE) > $@')";
    let workspace =
        Workspace::new(&[("BUILD.forge", rules), ("Dockerfile", DOCKERFILE), ("data/a", ""), ("data/a.log", "")]);
    workspace.write(".dockerignore", "**/*.log\n");
    crate::tiny_root::write_layer(&workspace);
    workspace
}

fn forge(workspace: &Workspace, arguments: &str) -> Outcome {
    workspace
        .run(workspace.command(arguments).envs(builder_variables(workspace)).env("FORGE_SECRET_TOKEN", "open&sesame"))
}

#[test]
fn an_image_is_built_again_only_for_its_own_inputs_or_a_new_pin() {
    let workspace = workspace();
    let build = || forge(&workspace, "build :g");
    build().exits(0).ran(&[BUILT, "genrule out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "first\na\nyes\n");
    workspace.shell("echo x > not-copied; echo x > data/a.log; touch data/a");
    build().exits(0).ran(&[]);
    workspace.write("data/a", "changed");
    build().exits(0).ran(&[BUILT]);
    workspace.write("data/b", "");
    build().exits(0).ran(&[BUILT, "genrule out"]);
    workspace.replace("BUILD.forge", "'first'", "'second word'");
    build().exits(0).ran(&[BUILT, "genrule out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "second word\na\nb\nyes\n");

    workspace
        .append("BUILD.forge", "\ngenrule(name = 'id', toolchain = ':ci', outs = ['id.txt'], cmd = 'cat /built > $@')");
    forge(&workspace, "build :id").exits(0);
    forge(&workspace, "lock --locked").exits(0);
    forge(&workspace, "lock --update :ci").exits(0);
    forge(&workspace, "build :g :id").exits(0).ran(&[BUILT, "genrule id.txt"]);
}

#[test]
fn another_machine_needs_no_builder() {
    let (server, mut workspace) = (CacheServer::forge("", &[]), workspace());
    workspace.run(server.command(&workspace, "build :ci --remote-upload").envs(builder_variables(&workspace))).exits(0);
    workspace.cache = workspace.home.path().join("second cache");
    workspace
        .run(workspace.command("build :g").env("PATH", "/nowhere"))
        .exits(5)
        .says("has no builder")
        .says("Buildah");
    workspace.run(server.command(&workspace, "build :g").env("PATH", "/nowhere")).exits(0).ran(&["genrule out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "first\na\nyes\n");
}

#[test]
fn a_failed_line_is_named_with_what_it_printed() {
    let workspace = workspace();
    workspace.replace("Dockerfile", "ENV FROM", "RUN echo no such \\\n  package >&2; exit 3\nENV FROM");
    forge(&workspace, "build :g").exits(1).says("failed on line 7 of Dockerfile").says("no such package").says("hint");
}

#[test]
fn a_copied_link_brings_what_it_leads_to() {
    let workspace = workspace();
    workspace.shell("mv data real; ln -s real data");
    forge(&workspace, "build :g").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "first\na\nyes\n");
}

#[test]
fn a_base_may_be_a_toolchain_of_the_workspace() {
    let rules = "oci_image(name = 'base', base = ':scratch', env = {'FROM_BASE': 'yes'})
dockerfile_toolchain(name = 'scratch', target = 'base', args = {'WORD': 'w'})
dockerfile_toolchain(name = 'ci', dockerfile = 'ci/Containerfile', context = 'ci', bases = {'BASE': ':base'})
genrule(name = 'g', toolchain = ':ci', outs = ['out'], cmd = 'cat /seen > $@')";
    let workspace = workspace();
    workspace.write("BUILD.forge", rules);
    workspace.write("ci/Containerfile", "\u{feff}ARG BASE\r\nFROM $BASE\r\nRUN echo $FROM_BASE > /seen\r\n");
    forge(&workspace, "build :g").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "yes\n");
}

#[test]
fn what_a_base_copies_with_onbuild_is_never_left_out() {
    let workspace = workspace();
    workspace.write(
        "../parent/Dockerfile",
        &format!("{}ONBUILD COPY forge.toml /all/\n", &DOCKERFILE[..DOCKERFILE.find("SHELL").unwrap()]),
    );
    let mut parent = std::process::Command::new("buildah");
    parent.args(["build", "--format", "docker", "-t", "localhost/parent", "-f", "../parent/Dockerfile", "."]);
    workspace.run(parent.current_dir(&workspace.root).envs(builder_variables(&workspace))).exits(0);
    workspace
        .write("Dockerfile", "FROM containers-storage:localhost/parent AS base\nCOPY data /data\nENV FROM_IMAGE=yes\n");
    workspace.replace("BUILD.forge", "cat /word", "ls /all/forge.toml");
    forge(&workspace, "build :g").exits(2).says("copies `forge.toml` with ONBUILD").says("whole_context");
    workspace.replace("BUILD.forge", "name = 'ci'", "name = 'ci', whole_context = True");
    forge(&workspace, "build :g").exits(0);
}

#[test]
fn a_secret_reaches_the_build_and_no_cache_or_message() {
    let workspace = workspace();
    workspace.replace("BUILD.forge", "name = 'ci'", "name = 'ci', secrets = ['TOKEN']");
    let uses = "ARG TOKEN\nRUN --mount=type=secret,id=TOKEN [ ${#TOKEN} = 11 ] && [ $(cat /run/secrets/TOKEN) = $TOKEN ]\nENV FROM";
    workspace.replace("Dockerfile", "ENV FROM", uses);
    let mut unmeant = workspace.command("build :g");
    workspace.run(unmeant.env("TOKEN", "open&sesame")).exits(2).says("FORGE_SECRET_TOKEN");
    forge(&workspace, "build :g").exits(0);

    let good = workspace.read("Dockerfile");
    for (line, cause) in [
        ("RUN echo \"$TOKEN\"; false", "***"),
        ("RUN echo \"$TOKEN\" > /left", "left a secret in /left"),
        ("ENV KEPT=$TOKEN", "put a secret in a variable"),
    ] {
        workspace.write("Dockerfile", &good.replace("ENV FROM", &format!("{line}\nENV FROM")));
        assert!(!forge(&workspace, "build :g").exits(1).says(cause).stderr.contains("sesame"));
    }
    let search = "find ../the* ../storage . -type f -print0 | xargs -0 zgrep -l sesame || true";
    assert_eq!(workspace.shell(search), "");
}

#[test]
fn an_image_keeps_what_only_dockers_format_has_and_stays_in_its_namespace() {
    let workspace = workspace();
    workspace.replace("Dockerfile", "ENV FROM", "HEALTHCHECK CMD cat /word\nENV FROM");
    workspace.append("BUILD.forge", "\noci_image(name = 'copy', base = ':ci')");
    forge(&workspace, "build :copy --cache-namespace pr-1").exits(0);
    let config = super::inspect(&workspace, "--config --raw", "oci:forge-out/copy/image");
    assert_eq!(config["config"]["Healthcheck"]["Test"][1], "cat /word");
    forge(&workspace, "build :ci").exits(0).ran(&[BUILT]);
}

#[test]
fn a_new_pin_gets_no_step_of_an_earlier_one_whatever_its_arguments() {
    let workspace = workspace();
    workspace.replace("BUILD.forge", "'first'", "param('word')");
    workspace.replace("BUILD.forge", "cat /word", "cat /built");
    let built = |word: &str| {
        forge(&workspace, &format!("build :g --param word={word}")).exits(0);
        workspace.read("forge-out/g/out")
    };
    let before = built("a");
    forge(&workspace, "lock --update --param word=b").exits(0);
    built("b");
    assert_ne!(built("a"), before);
}

#[test]
fn a_mounted_file_is_never_stale() {
    let workspace = workspace();
    workspace.replace("Dockerfile", "ENV FROM", "RUN --mount=type=bind,source=v,target=/v cat /v > /word\nENV FROM");
    for version in ["1\n", "2\n", "3\n"] {
        workspace.write("v", version);
        forge(&workspace, "build :g").exits(0);
        assert_eq!(workspace.read("forge-out/g/out"), format!("{version}a\nyes\n"));
    }
}

#[test]
fn the_context_is_the_one_that_the_builder_finds_by_itself() {
    let workspace = workspace();
    workspace.replace("Dockerfile", "COPY data /data", "COPY data/?.* /data/");
    workspace.replace("BUILD.forge", "cat /word; ls /data; echo $$FROM_IMAGE", "ls /data");
    workspace.shell("touch data/{a,b,é}.{txt,log,md}");
    workspace.write(".dockerignore", "data/[!a].txt\ndata/**.log\ndata/*.md\n!**/?.md\n");
    forge(&workspace, "build :g").exits(0);
    workspace.replace("Dockerfile", "ENV FROM", "RUN ls /data > /dev/stdout\nENV FROM");
    let mut plain = std::process::Command::new("buildah");
    plain.args(["build", "--format", "docker", "--build-arg=WORD=w", "--target=base", "."]);
    let plain = workspace.run(plain.current_dir(&workspace.root).envs(builder_variables(&workspace)));
    let listed = Vec::from_iter(
        plain.exits(0).stdout.lines().filter(|line| line.contains('.') && !line.contains(' ')).map(str::to_owned),
    );
    assert!(listed.contains(&"é.txt".to_owned()), "{listed:?}");
    assert_eq!(Vec::from_iter(workspace.read("forge-out/g/out").lines()), listed);
}

#[test]
fn a_proxys_login_reaches_no_cache_or_message() {
    let workspace = workspace();
    for (line, cause) in [("echo $http_proxy; false", "***127"), ("echo $http_proxy > /left", "left a secret in /left")]
    {
        workspace.write("Dockerfile", &DOCKERFILE.replace("ENV FROM", &format!("RUN {line}\nENV FROM")));
        let mut build = workspace.command("build :g");
        build.envs(builder_variables(&workspace)).env("http_proxy", "http://u:sesame@127.0.0.1:9");
        assert!(!workspace.run(&mut build).exits(1).says(cause).stderr.contains("sesame"));
    }
    assert_eq!(workspace.shell("find ../the* -type f -print0 | xargs -0 zgrep -l sesame || true"), "");
}
