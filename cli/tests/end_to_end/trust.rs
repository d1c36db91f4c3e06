//! Who may write where, and where a token goes.

use crate::http::sha256;
use crate::servers::CacheServer;
use crate::workspace::{Outcome, Workspace};

const MAIN: &str = "secret-of-the-main-branch";
const REQUEST: &str = "secret-of-pull-requests";
const READER: &str = "secret-of-the-laptops";

fn guarded(flags: &str) -> CacheServer {
    let tokens = format!(
        "[[token]]\nsecret = '{MAIN}'\nwrite = ['trusted']\n\
         [[token]]\nsecret = '{REQUEST}'\nread = ['trusted']\nwrite = ['*']\n\
         [[token]]\nsecret = '{READER}'\nread = ['trusted']"
    );
    CacheServer::forge(&format!("--tokens tokens.toml {flags}"), &[("tokens.toml", &tokens)])
}

fn machine() -> Workspace {
    Workspace::genrule("cmd = 'seq 200000 > $@; env >> $@'", &[])
}

/// It also checks that the token is in nothing that forge says or writes.
fn build(server: &CacheServer, token: &str, flags: &str) -> Outcome {
    let workspace = machine();
    let outcome = workspace.run(server.command(&workspace, &format!("build {flags}")).env("FORGE_REMOTE_TOKEN", token));
    assert!(!outcome.exits(0).stderr.contains(token));
    workspace.shell(&format!("! grep -rq {token} .. '{}/data'", server.folder.path().display()));
    outcome
}

#[test]
fn a_token_writes_only_its_own_namespaces_over_grpc() {
    let server = guarded("");
    for (token, flags) in [
        (READER, ""),
        (READER, "--cache-namespace pr-1"),
        (REQUEST, ""),
        (REQUEST, "--cache-namespace trusted"),
        ("a-secret-that-nobody-has", ""),
    ] {
        build(&server, token, &format!("--remote-upload {flags}")).warns_of_the_remote(1).says("could not upload 1");
        assert_eq!(server.metric(&["forge_cache_files"]), 0);
    }
    build(&server, REQUEST, "--remote-upload --cache-namespace pr-1").warns_of_the_remote(0);
    build(&server, REQUEST, "--cache-namespace pr-1").ran(&[]);
    build(&server, MAIN, "--remote-upload").ran(&["genrule out"]).warns_of_the_remote(0);
    build(&server, READER, "").ran(&[]);
    server.run(&machine(), "build").exits(0).ran(&["genrule out"]).says("set FORGE_REMOTE_TOKEN");
}

#[test]
fn a_token_writes_only_its_own_namespaces_over_http() {
    let (server, hash) = (guarded(""), sha256(b"value"));
    let status = |method, path: &str, token| server.try_http(method, path, token, b"value").unwrap().0;
    for name in [format!("ac/{hash}"), format!("cas/{hash}"), "a/b/c/sccache".into(), "ab/ccache".into()] {
        for start in
            ["", "/ns/trusted", "/", "/ns/pr-1/../..", "/ns/pr-1/../trusted", "/ns/%74rusted", "/ns/.", "/NS/pr-1"]
        {
            for method in ["PUT", "DELETE", "POST", "MKCOL", "MOVE", "COPY"] {
                for token in [None, Some(READER), Some(REQUEST)] {
                    let status = status(method, &format!("{start}/{name}"), token);
                    assert!([400, 401, 403].contains(&status), "{method} {start}/{name}: {status}");
                }
            }
        }
        assert_eq!(status("PUT", &format!("/ns/pr-1/{name}"), Some(READER)), 403);
    }
    assert_eq!(server.metric(&["forge_cache_files"]), 0);

    let read = |path: &str, token| server.try_http("GET", path, token, b"").unwrap().0;
    assert_eq!([status("PUT", "/ns/pr-1/own", Some(REQUEST)), status("PUT", "/shared", Some(MAIN))], [201, 201]);
    assert_eq!([read("/ns/pr-1/own", Some(REQUEST)), read("/ns/pr-1/shared", Some(REQUEST))], [200, 200]);
    assert_eq!([read("/own", Some(MAIN)), read("/ns/pr-1/own", Some(READER)), read("/shared", None)], [404, 403, 401]);
    assert_eq!(status("DELETE", "/ns/pr-1/shared", Some(REQUEST)), 404);
    assert_eq!(read("/shared", Some(READER)), 200);
}

#[test]
fn a_token_goes_only_to_a_host_that_the_user_has_named() {
    let server = guarded("");
    build(&server, MAIN, "--remote-upload");
    let (url, flags) = (&server.url, format!("[config.ci]\nflags = ['--remote-cache', '{}']", server.url));
    let (setting, kept) =
        (format!("remote_cache = '{url}'"), format!("[credentials.'{}']\ntoken = '{READER}'", server.address));
    let elsewhere = format!("grpc://{}", crate::servers::free_address());
    for (shared, own, arguments, variable, is_sent) in [
        (setting.as_str(), "", "build".to_owned(), None, false),
        (&flags, "", "build --config ci".into(), None, false),
        (&flags, "", "build --config ci".into(), Some(&elsewhere), false),
        (&flags, &format!("remote_cache = '{elsewhere}'"), "build --config ci".into(), None, false),
        (&setting, "", format!("build --remote-cache {url}"), None, true),
        (&setting, "", "build".into(), Some(url), true),
        (&setting, &kept, "build".into(), None, true),
        ("", &setting, "build".into(), None, true),
        ("", &flags, "build --config ci".into(), None, true),
    ] {
        let workspace = machine();
        workspace.write("forge.toml", shared);
        workspace.user_settings(own);
        let mut forge = workspace.command(&arguments);
        forge.env("FORGE_REMOTE_TOKEN", READER).envs(variable.map(|url| ("FORGE_REMOTE_CACHE", url)));
        let outcome = workspace.run(&mut forge);
        match is_sent {
            true => outcome.exits(0).ran(&[]),
            false => outcome.exits(0).ran(&["genrule out"]).says("is not sent to a host that only forge.toml names"),
        };
    }
}

#[test]
fn tls_needs_a_certificate_that_the_user_trusts() {
    let keys = Workspace::new(&[]);
    keys.shell(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -subj /CN=authority -keyout ca.key -out ca.pem
        $new -subj /CN=cache -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
          -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let folder = keys.root.display();
    let server = guarded(&format!("--tls-cert '{folder}/cert.pem' --tls-key '{folder}/key.pem'"));
    build(&server, MAIN, "--remote-upload").warns_of_the_remote(1).says("ertificate");
    for ran in [&["genrule out"][..], &[]] {
        let workspace = machine();
        workspace.user_settings(&format!("remote_ca = '{folder}/ca.pem'"));
        let mut forge = server.command(&workspace, "build --remote-upload");
        workspace.run(forge.env("FORGE_REMOTE_TOKEN", MAIN)).exits(0).ran(ran).warns_of_the_remote(0);
    }
    keys.write("forge.toml", "remote_ca = 'ca.pem'");
    keys.forge("build").exits(2).says("cannot hold `remote_ca`");
    keys.forge("cache serve --dir d --tls-cert cert.pem --tls-key ca.key").exits(2).says("cannot be used");
}

#[test]
fn a_server_without_sound_tokens_does_not_start_and_shows_none() {
    let workspace = Workspace::new(&[]);
    workspace.forge("cache serve --dir d --listen 0.0.0.0:0").exits(2).says("--tokens");
    for (tokens, complaint) in [
        (String::new(), "no [[token]]"),
        ("[[token]]\nsecret = 'short'".into(), "16 or more"),
        (format!("[[token]]\nsecret = {MAIN}"), "tokens.toml:2"),
        (format!("token = '{MAIN}'"), "tokens.toml:1"),
        (format!("[[token]]\n{MAIN} = true"), "unknown field"),
        (format!("[[token]]\nsecret = '{MAIN}'\n[[token]]\nsecret = '{MAIN}'"), "the same secret"),
    ] {
        workspace.write("tokens.toml", &tokens);
        assert!(
            !workspace.forge("cache serve --dir d --tokens tokens.toml").exits(2).says(complaint).stderr.contains(MAIN)
        );
    }
}
