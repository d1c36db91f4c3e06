//! A user's secrets reach no cache, report or log, and cross no network in the clear.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use bstr::ByteSlice;

use crate::http::{Server, sha256};
use crate::servers::CacheServer;
use crate::workspace::{Outcome, Workspace, sandboxes};

const OF_THE_CALLER: &str = "tok-of-the-caller-0123456789";
const OF_THE_SETTINGS: &str = "tok-of-the-settings-<&>-0123456789";
const OF_DOCKER: &str = "tok-of-docker-0123456789";
/// The start of each, so that one that was cut short or escaped is found too.
const SIGN: &str = "tok-of-";

fn docker_login() -> String {
    BASE64_STANDARD.encode(format!("me:{OF_DOCKER}"))
}

fn log_in_to_docker(workspace: &Workspace, host: &str) {
    workspace
        .write("../.docker/config.json", &format!(r#"{{"auths": {{"{host}": {{"auth": "{}"}}}}}}"#, docker_login()));
}

/// The bytes, and all that they hold in zstd, in which entries and bundles travel.
fn with_all_unpacked(bytes: &[u8]) -> Vec<u8> {
    let mut all = bytes.to_vec();
    for start in bytes.find_iter(&[0x28, 0xB5, 0x2F, 0xFD]) {
        let mut unpacked = Vec::new();
        std::io::copy(&mut zstd::Decoder::new(&bytes[start..]).unwrap().single_frame(), &mut unpacked).ok();
        all.extend(with_all_unpacked(&unpacked));
    }
    all
}

/// The files under `folder` that have `text` in their name or their content.
fn files_that_hold(folder: &Path, text: &str) -> Vec<String> {
    let mut found = Vec::new();
    for item in walkdir::WalkDir::new(folder).into_iter().flatten() {
        let name = item.path().strip_prefix(folder).unwrap().display().to_string();
        let content = if item.file_type().is_file() { std::fs::read(item.path()).unwrap() } else { Vec::new() };
        if name.contains(text) || with_all_unpacked(&content).contains_str(text) {
            found.push(name);
        }
    }
    found.sort();
    found
}

/// It gives both values away by every route that a test has.
const CARELESS_TEST: &str = r#"#!/bin/bash -x
[ "${#A}${#B}" = 2834 ] || exit 9
for value in "$A" "$B"; do
  echo "$value" | tee "$TEST_UNDECLARED_OUTPUTS_DIR/$value" "/forge/build/copy"
  ln -sf "$value" /forge/build/link
  "$value" || true
done
[ -e fails ] && failure="<failure message='$A'/>"
echo "<testsuite name='s'><testcase name='logs in with $A'>$failure</testcase></testsuite>" > "$XML_OUTPUT_FILE"
[ ! -e fails ]
"#;

#[test]
fn a_planted_token_is_in_no_file_and_no_output() {
    for sandbox in sandboxes() {
        let (server, registry) = (CacheServer::forge("", &[]), Server::start());
        let build =
            format!("sh_test(name = 't', src = 't.sh')\noci_toolchain(name = 'i', image = '{}/i')", registry.host());
        let workspace = Workspace::new(&[("BUILD.forge", &build), ("t.sh", CARELESS_TEST), ("fails", "")]);
        workspace.user_settings(&format!("[config.mine]\nflags = ['--test-env', 'B={OF_THE_SETTINGS}']"));
        log_in_to_docker(&workspace, registry.host());
        registry.state.lock().unwrap().heads.insert("/v2/".into(), "401 No\r\nWWW-Authenticate: Basic realm=r".into());

        let forge = |arguments: &str| -> Outcome {
            let mut command = server.command(&workspace, arguments);
            command.env("A", OF_THE_CALLER).env("FORGE_SANDBOX", &sandbox).env("GITHUB_ACTIONS", "true");
            command.env("FORGE_LOG", "trace");
            let outcome = workspace.run(command.env("GITHUB_STEP_SUMMARY", "../job.md"));
            let said = format!("{}{}", outcome.stdout, outcome.stderr);
            assert!(!said.contains(SIGN) && !said.contains(&docker_login()), "{said}");
            assert_eq!(files_that_hold(workspace.home.path(), SIGN), [".config/forge/config.toml"], "{arguments}");
            assert_eq!(files_that_hold(workspace.home.path(), &docker_login()), [".docker/config.json"]);
            assert_eq!(files_that_hold(server.folder.path(), SIGN), [""; 0]);
            outcome
        };
        let flags = "--config mine --test-env A --junit ../junit.xml --memory-svg ../memory.svg --remote-upload";
        forge(&format!("build :i {flags}")).exits(2);
        assert!(registry.state.lock().unwrap().requests.iter().any(|head| head.contains(&docker_login())));

        forge(&format!("test :t {flags}")).exits(3).says("to reproduce: forge test //:t --config mine --test-env A\n");
        assert!(workspace.read("forge-out/.logs/t/t.sh/test.log").contains("+ echo ***"));
        forge("report -o ../page.html --trace ../trace.json").exits(0);
        forge(&format!("test :t --test-output streamed {flags}")).exits(3).says("+ echo ***");
        forge(&format!("test :t --run-under env {flags}")).exits(3).shows("+ echo ***");

        workspace.shell("rm fails");
        let passed = forge(&format!("test :t --test-output all {flags}"));
        passed.exits(0).judges(&[("s.logs in with ***", "passed")]).says("+ echo ***");
        assert_eq!(passed.summary["remote_cache"]["entries_uploaded"], 1);
        forge(&format!("test :t --test-env A={OF_THE_CALLER} {flags} --partition 1/1")).exits(0).ran(&[]);
        forge(&format!("cache export :t -o ../bundle {flags}")).exits(0);
        forge("explain :t").exits(0);
    }
}

#[test]
fn a_switch_or_a_short_number_is_no_secret() {
    let workspace = Workspace::new(&[("BUILD.forge", "sh_test(name = 't', src = 't.sh')"), ("t.sh", "echo is $A")]);
    for (value, shown) in [("true", "true"), ("DEBUG", "DEBUG"), ("8080", "8080"), ("s3cr", "***"), ("12345678", "***")]
    {
        let mut command = workspace.command("test --test-env A --test-output all");
        workspace.run(command.env("A", value)).exits(0).says(&format!("is {shown}"));
    }
}

#[test]
fn a_mistake_in_the_settings_or_in_a_url_does_not_show_the_secret_near_it() {
    let workspace = Workspace::new(&[("BUILD.forge", "sh_test(name = 't', src = 't.sh')"), ("t.sh", "")]);
    let mistakes = [
        format!("flags = ['--test-env', 'A=1', 'B={OF_THE_CALLER}']"),
        format!("flags = ['--keep-going', 'B={OF_THE_CALLER}']"),
        format!("flags = [\n'--test-env',\n'B={OF_THE_CALLER}' '--keep-going',\n]"),
    ];
    for mistake in mistakes {
        workspace.user_settings(&format!("[config.mine]\n{mistake}"));
        let outcome = workspace.forge("test --config mine");
        assert!(!outcome.exits(2).stderr.contains(SIGN), "{}", outcome.stderr);
    }

    // The `#` makes it no URL at all, so no parser can take the password out.
    workspace.user_settings("");
    let url = format!("https://me:a#{OF_THE_CALLER}@127.0.0.1/r.git");
    workspace.write("url.star", &format!("URL = '{url}'"));
    workspace.write("BUILD.forge", "load(':url.star', 'URL')\ngit_repository(name = 'r', remote = URL)");
    let outcome = workspace.forge("build :r --offline");
    assert!(outcome.stderr.contains("127.0.0.1/r.git") && !outcome.stderr.contains(SIGN), "{}", outcome.stderr);
}

#[test]
fn a_later_test_gets_the_real_value_that_its_fixture_wrote() {
    let lists = r#"enable_testing()
        add_test(NAME login COMMAND sh -c "echo $A > token")
        add_test(NAME use COMMAND sh -c "test $(cat token) = $A && echo $A")
        set_tests_properties(login PROPERTIES FIXTURES_SETUP f)
        set_tests_properties(use PROPERTIES FIXTURES_REQUIRED f PASS_REGULAR_EXPRESSION "caller-0123")"#;
    let workspace = Workspace::c_project(lists, &[]);
    workspace.write("BUILD.forge", "cmake_project(name = 'p')\nctest(name = 't', project = ':p')");
    let test = || workspace.run(workspace.command("test --test-env A").env("A", OF_THE_CALLER));
    test().exits(0).cases([2, 0, 0, 0]);
    test().exits(0).ran(&[]);
    assert_eq!(files_that_hold(workspace.home.path(), SIGN), [""; 0]);
}

#[test]
fn a_run_that_took_the_value_for_public_does_not_serve_one_that_does_not() {
    let workspace = Workspace::new(&[("BUILD.forge", "sh_test(name = 't', src = 't.sh')"), ("t.sh", "echo $A")]);
    workspace.forge(&format!("test --test-output all --test-env A={OF_THE_CALLER}")).exits(0).says(OF_THE_CALLER);
    let outcome = workspace.run(workspace.command("test --test-output all --test-env A").env("A", OF_THE_CALLER));
    assert!(!outcome.exits(0).stderr.contains(SIGN));
}

#[test]
fn a_test_with_a_value_of_the_callers_stays_off_the_farm() {
    let farm = CacheServer::executor();
    let workspace =
        crate::tiny_root::workspace("sh_test(name = 't', src = 't.sh', toolchain = ':tiny')", &[("t.sh", "echo $A")]);
    let outcome = workspace.run(farm.farm_command(&workspace, "test :t --test-env A").env("A", OF_THE_CALLER));
    assert!(outcome.exits(0).says("runs on this machine: it gets a value from").kinds_run("remote").is_empty());
    assert!(farm.on_farm(&workspace, "test :t --test-env A=public").exits(0).kinds_run("remote").contains("test"));
}

/// Runs forge behind `proxy`, and says whether any request had a login.
fn sends_a_login(workspace: &Workspace, proxy: &Server, no_proxy: &str) -> bool {
    let mut command = workspace.command("build :s");
    workspace.run(command.env("http_proxy", &proxy.url).env("no_proxy", no_proxy));
    let requests = std::mem::take(&mut proxy.state.lock().unwrap().requests);
    assert!(!requests.is_empty());
    requests.iter().any(|head| head.to_lowercase().contains("\nauthorization:"))
}

#[test]
fn a_login_goes_without_tls_only_where_the_user_has_said_so() {
    let lfs_pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n", sha256(b"x"));
    let dvc_pointer = format!("outs:\n- md5: {}\n  path: a\n", "0".repeat(32));
    let sources = [
        "http_archive(name = 's', urls = ['http://outside.example/a.tar'])",
        "pypi_source(name = 's', package = 'a', version = '1')",
        "debian_source(name = 's', package = 'a', suite = 'stable')",
        "oci_toolchain(name = 's', image = 'a')",
        "pointer_files(name = 's', srcs = ['lfs'], format = 'lfs', remote = 'http://outside.example/r.git')",
        "pointer_files(name = 's', srcs = ['a.dvc'], format = 'dvc', remote = 'http://outside.example/r')",
    ];
    let mirrors =
        "[mirrors]\npypi = 'http://outside.example'\ndebian = 'http://outside.example'\noci = 'http://outside.example'";
    let login = "username = 'me'\npassword = 'secret'";
    let proxy = Server::start();
    proxy.state.lock().unwrap().heads.insert("/v2/".into(), "401 No\r\nWWW-Authenticate: Basic realm=r".into());
    for source in sources {
        let files = [("BUILD.forge", source), ("forge.toml", mirrors), ("lfs", &lfs_pointer), ("a.dvc", &dvc_pointer)];
        let workspace = Workspace::new(&files);
        log_in_to_docker(&workspace, "outside.example");
        workspace.user_settings(&format!("[credentials.'outside.example']\n{login}"));
        assert!(!sends_a_login(&workspace, &proxy, ""), "{source}");
        workspace.user_settings(&format!("[credentials.'http://outside.example']\n{login}"));
        assert!(sends_a_login(&workspace, &proxy, ""), "{source}");
        workspace.user_settings(&format!("{mirrors}\n[credentials.'outside.example']\n{login}"));
        assert!(sends_a_login(&workspace, &proxy, ""), "{source}");
    }
}

#[test]
fn a_login_for_this_machine_is_not_handed_on_to_a_host_without_tls() {
    let (local, proxy) = (Server::start(), Server::start());
    let heads = [
        ("/a.tar", "302 Found\r\nLocation: http://outside.example/a.tar"),
        ("/v2/", "401 No\r\nWWW-Authenticate: Bearer realm=\"http://outside.example/token\""),
    ];
    local.state.lock().unwrap().heads.extend(heads.map(|(path, head)| (path.into(), head.into())));
    let download = r#"{"href": "http://outside.example/object", "header": {"Authorization": "Bearer derived"}}"#;
    local.put("/objects/batch", format!(r#"{{"objects": [{{"actions": {{"download": {download}}}}}]}}"#));
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n", sha256(b"x"));
    let sources = [
        format!("http_archive(name = 's', urls = ['{}/a.tar'])", local.url),
        format!("oci_toolchain(name = 's', image = '{}/a')", local.host()),
        format!("pointer_files(name = 's', srcs = ['lfs'], format = 'lfs', remote = '{}')", local.url),
    ];
    for source in &sources {
        let workspace = Workspace::new(&[("BUILD.forge", source), ("lfs", &pointer)]);
        workspace.user_settings(&format!("[credentials.'{}']\nusername = 'me'\npassword = 'secret'", local.host()));
        assert!(!sends_a_login(&workspace, &proxy, "127.0.0.1"), "{source}");
        // A proxy may be anywhere, and would see the login for this machine too.
        assert!(!sends_a_login(&workspace, &proxy, ""), "{source}");
    }
}
