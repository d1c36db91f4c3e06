//! Every protocol through a real Squid.

use super::{Daemon, RAN, certificates, machine};
use crate::servers::{CacheServer, free_address};
use crate::workspace::{Outcome, Workspace};

/// Squid with the rules that its package installs. It alone knows the host `inside.test`, so nothing gets there without it.
struct Squid {
    url: String,
    /// It starts the names of its files in `/dev/shm`.
    name: String,
    _daemon: Daemon,
    _folder: Workspace,
}

impl Squid {
    /// Those rules allow a tunnel only to port 443, on which a test may not listen. `tls_port` stands for that.
    fn start(tls_port: &str) -> Self {
        let (folder, address) = (Workspace::new(&[("../hosts", "127.0.0.1 inside.test\n")]), free_address());
        folder.shell(&format!(
            "cd ..; chmod 755 .; grep -E '^(acl|http_access)' /etc/squid/squid.conf | sed 's/^acl SSL_ports.*/acl SSL_ports port {tls_port}/' > squid.conf
            printf '%s\\n' 'http_port {address}' \"hosts_file $PWD/hosts\" 'dns_nameservers 127.0.0.1' 'pid_filename none' 'cache deny all' \\
              'access_log none' 'cache_log /dev/null' 'pinger_enable off' 'netdb_filename none' 'visible_hostname proxy' >> squid.conf"
        ));
        let name = format!("forge{}", address.rsplit(':').next().unwrap());
        let settings = folder.home.path().join("squid.conf");
        let daemon = Daemon::start(
            folder.home.path(),
            "squid",
            &["-N", "-n", &name, "-f", settings.to_str().unwrap()],
            &address,
        );
        Self { url: format!("http://{address}"), name, _daemon: daemon, _folder: folder }
    }
}

impl Drop for Squid {
    fn drop(&mut self) {
        for file in std::fs::read_dir("/dev/shm").unwrap().flatten() {
            if file.file_name().to_string_lossy().starts_with(&format!("{}-", self.name)) {
                std::fs::remove_file(file.path()).ok();
            }
        }
    }
}

fn inside(url: &str) -> String {
    url.replace("127.0.0.1", "inside.test")
}

#[test]
fn a_debian_toolchain_and_an_s3_cache_go_through_http_proxy() {
    let squid = Squid::start("443");
    let (workspace, mirror) = crate::debian::with_repository();
    workspace.replace("../.config/forge/config.toml", &mirror.url, &inside(&mirror.url));
    workspace.run(workspace.command("build :g").env("http_proxy", &squid.url)).exits(0);
    assert!(mirror.state.lock().unwrap().requests.iter().all(|request| request.contains("squid")));

    let bucket = CacheServer::minio();
    for ran in [RAN, &[]] {
        let workspace = machine();
        let mut forge = bucket.command(&workspace, "build --remote-upload");
        forge.env("AWS_ENDPOINT_URL", inside(&format!("http://{}", bucket.address))).env("http_proxy", &squid.url);
        workspace.run(&mut forge).exits(0).ran(ran).warns_of_the_remote(0);
    }
}

#[test]
fn a_grpc_cache_is_reached_by_a_tunnel_unless_no_proxy_lists_it() {
    let keys = certificates();
    let folder = keys.home.path().display();
    let server = CacheServer::forge(&format!("--tls-cert {folder}/server.pem --tls-key {folder}/server.key"), &[]);
    let build = |url: &str, variables: &[(&str, &str)]| -> Outcome {
        let workspace = machine();
        workspace.user_settings(&format!("remote_ca = '{folder}/ca.pem'"));
        let mut forge = workspace.command(&format!("build --remote-upload --remote-cache {url}"));
        workspace.run(forge.envs(variables.iter().copied()))
    };
    let squid = Squid::start(server.address.rsplit(':').next().unwrap());
    for ran in [RAN, &[]] {
        build(&inside(&server.url), &[("https_proxy", &squid.url)]).exits(0).ran(ran).warns_of_the_remote(0);
    }

    let strict = Squid::start("443");
    let refused = build(&server.url, &[("HTTPS_PROXY", &strict.url.replace("//", "//me:sesame@"))]);
    refused.exits(0).ran(RAN).says("of `HTTPS_PROXY`, which `no_proxy` can bypass");
    assert!(!refused.stderr.contains("sesame"));
    build(&server.url, &[("https_proxy", &strict.url), ("no_proxy", "a.example, 127.0.0.0/8")]).exits(0).ran(&[]);
    build(&server.url, &[("http_proxy", &strict.url)]).exits(0).ran(&[]);
}
