//! Basic, a header and a client certificate, each against a real nginx in front of a cache, a farm and a download.

use super::{Daemon, RAN, certificates, machine};
use crate::http::Server;
use crate::servers::{CacheServer, free_address};
use crate::workspace::Workspace;

const SECRET: &str = "open-sesame";

/// What nginx demands, the user's credentials for that, and how a refusal names them.
const METHODS: [(&str, &str, &str); 3] = [
    (
        "auth_basic team; auth_basic_user_file users;",
        "username = 'me'\npassword = 'open-sesame'",
        "a user name and password",
    ),
    (
        "if ($http_x_api_key != open-sesame) { return 403; }",
        "headers = { x-api-key = 'open-sesame' }",
        "the header `x-api-key`",
    ),
    (
        "ssl_verify_client on; ssl_client_certificate ca.pem;",
        "client_certificate = 'KEYS/client.pem'\nclient_key = 'KEYS/client.key'",
        "a client certificate",
    ),
];

/// Starts nginx with TLS in front of `backend`, and gives its address. It serves `/file` itself.
fn nginx(keys: &Workspace, demand: &str, backend: &CacheServer) -> (Daemon, String) {
    let address = free_address();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path temporary;")).concat();
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}}
        http {{ access_log off; client_max_body_size 0; {temporary}
          server {{ listen {address} ssl http2; ssl_certificate server.pem; ssl_certificate_key server.key; {demand}
            location = /file {{ alias users; }}
            location / {{ grpc_pass grpc://{}; }} }} }}",
        backend.address
    );
    keys.write("../nginx.conf", &settings);
    keys.write("../users", &format!("me:{{PLAIN}}{SECRET}\n"));
    let folder = keys.home.path();
    let arguments = ["-e", "/dev/null", "-p", folder.to_str().unwrap(), "-c", "nginx.conf"];
    (Daemon::start(folder, "nginx", &arguments, &address), address)
}

fn log_in(workspace: &Workspace, keys: &Workspace, address: &str, credentials: &str) {
    let settings = format!("remote_ca = 'KEYS/ca.pem'\n[credentials.'{address}']\n{credentials}");
    workspace.user_settings(&settings.replace("KEYS", keys.home.path().to_str().unwrap()));
}

#[test]
fn a_cache_and_a_download_take_each_login_and_a_refusal_names_it() {
    let (keys, strangers) = (certificates(), certificates());
    for (demand, credentials, method) in METHODS {
        let cache = CacheServer::forge("", &[]);
        let (_nginx, address) = nginx(&keys, demand, &cache);
        let build = |credentials: &str| {
            let workspace = machine();
            log_in(&workspace, &keys, &address, credentials);
            workspace.forge(&format!("build --remote-upload --remote-cache grpcs://{address}"))
        };
        let download = |credentials: &str| {
            let workspace = Workspace::new(&[(
                "BUILD.forge",
                &format!("http_file(name = 'f', urls = ['https://{address}/file'])"),
            )]);
            log_in(&workspace, &keys, &address, credentials);
            workspace.run(workspace.command("build :f").env("SSL_CERT_FILE", keys.path("../ca.pem")))
        };
        build(credentials).exits(0).ran(RAN).warns_of_the_remote(0);
        build(credentials).exits(0).ran(&[]);
        download(credentials).exits(0);

        build("").exits(0).ran(RAN).says("forge sent no login");
        let wrong =
            credentials.replace(SECRET, "wrong-sesame").replace("KEYS", strangers.home.path().to_str().unwrap());
        for (refused, status) in [(build(&wrong), 0), (download(&wrong), 5)] {
            refused.exits(status).says(&format!("forge sent {method}")).says(&format!("[credentials.\"{address}\"]"));
            assert!(!refused.stderr.contains("sesame"));
        }
    }
}

#[test]
fn a_farm_takes_a_certificate_with_a_header_from_the_environment() {
    let (keys, farm) = (certificates(), CacheServer::executor());
    let (_nginx, address) = nginx(&keys, &[METHODS[1].0, METHODS[2].0].concat(), &farm);
    let workspace = crate::farm::workspace("genrule(name = 'g', outs = ['out'], cmd = 'echo a > $@')", &[]);
    log_in(&workspace, &keys, &address, METHODS[2].1);
    let mut forge = workspace.command(&format!("build :g --remote-executor grpcs://{address}"));
    workspace.run(&mut forge).exits(5).says("forge sent a client certificate").says("FORGE_REMOTE_HEADER");
    let outcome = workspace.run(forge.env("FORGE_REMOTE_HEADER", format!("x-api-key={SECRET}")));
    assert!(outcome.exits(0).kinds_run("remote").contains("genrule"));
}

#[test]
fn a_redirect_keeps_the_login_within_one_server_and_only_there() {
    let (server, other) = (Server::start(), Server::start());
    server.put("/new", "content");
    other.put("/new", "content");
    server.state.lock().unwrap().needs_authorization = Some(format!("Bearer {SECRET}"));
    for (location, receiver) in [("/new".to_owned(), &server), (format!("{}/new", other.url), &other)] {
        server.state.lock().unwrap().heads.insert("/old".into(), format!("302 Found\r\nLocation: {location}"));
        let workspace =
            Workspace::new(&[("BUILD.forge", &format!("http_file(name = 'f', urls = ['{}/old'])", server.url))]);
        workspace.user_settings(&format!("[credentials.'{}']\ntoken = '{SECRET}'\n{}", server.host(), METHODS[1].1));
        workspace.forge("build :f").exits(0);
        let request = receiver.state.lock().unwrap().requests.pop().unwrap();
        assert_eq!(request.matches(SECRET).count(), if location == "/new" { 2 } else { 0 }, "{request}");
    }
}

#[test]
fn a_mistake_in_credentials_shows_no_secret() {
    for (lines, complaint) in [
        ("[credentials.a.headers]\nx = 'open-sesame", "config.toml:2"),
        ("[credentials.a]\nheaders = { 'a b' = 'open-sesame' }", "the name of a header"),
        ("[credentials.a]\nheaders = 'open-sesame'", "credentials are a `token`"),
        ("[credentials.a]\npassword = 'open-sesame'", "credentials are a `token`"),
        ("[credentials.a]\nclient_key = 'key.pem'", "needs a `client_certificate`"),
    ] {
        let workspace = machine();
        workspace.user_settings(lines);
        assert!(!workspace.forge("build").exits(2).says(complaint).stderr.contains(SECRET));
    }
}
