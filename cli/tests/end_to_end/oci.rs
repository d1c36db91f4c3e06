//! `oci_toolchain`, against a real registry server on loopback, and from files.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::http::{Server, sha256};
use crate::servers::wait_until;
use crate::tiny_root;
use crate::workspace::{PATH, Workspace};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const SEEN: &str = "/data/kept /data/opaque /data/opaque/new yes\n";

/// Writes the folder `layout`, and gives each blob with its type, those that others name first.
fn write_layout(workspace: &Workspace) -> Vec<(&'static str, Vec<u8>)> {
    tiny_root::write_layer(workspace);
    workspace.shell(
        "mkdir -p 1/data/{opaque,gone} 2/data/opaque; touch 1/data/{kept,gone/f,opaque/old} 2/data/{.wh.gone,opaque/new,opaque/.wh..wh..opq}
        tar -C 1 -czf 1.tar .; tar -C 2 -czf 2.tar .; mkdir -p layout/blobs/sha256",
    );
    let mut blobs = Vec::new();
    let mut add = |kind: &'static str, bytes: Vec<u8>| {
        std::fs::write(workspace.path("layout/blobs/sha256").join(sha256(&bytes)), &bytes).unwrap();
        let descriptor =
            json!({"mediaType": kind, "size": bytes.len(), "digest": format!("sha256:{}", sha256(&bytes))});
        blobs.push((kind, bytes));
        descriptor
    };
    let read = |name| std::fs::read(workspace.path(name)).unwrap();
    let layers =
        ["base.tar", "1.tar", "2.tar"].map(|name| add("application/vnd.oci.image.layer.v1.tar+gzip", read(name)));
    let config = add(
        "application/vnd.oci.image.config.v1+json",
        json!({"config": {"Env": ["FROM_IMAGE=yes"]}}).to_string().into(),
    );
    let here = workspace.shell("dpkg --print-architecture");
    let manifests = [("s390x", &layers[..1]), (here.trim(), &layers[..])].map(|(architecture, layers)| {
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        let mut descriptor = add(MANIFEST, manifest.to_string().into());
        descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
        descriptor
    });
    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string();
    workspace.write("layout/index.json", &index);
    add(INDEX, index.into());
    blobs
}

fn use_image(workspace: &Workspace, image: &str) {
    let show = "cmd = 'echo $$(find /data -mindepth 1 | sort) $$FROM_IMAGE > $@'";
    let rules = format!(
        "oci_toolchain(name = 't', image = '{image}')\ngenrule(name = 'g', toolchain = ':t', outs = ['out'], {show})"
    );
    workspace.write("BUILD.forge", &rules);
}

pub struct Registry {
    pub host: String,
    process: Child,
    token: String,
    repository: &'static str,
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

impl Registry {
    /// It lets in only those who bring the token, which `tokens` gives out.
    pub fn start(workspace: &Workspace, tokens: &Server, repository: &'static str) -> Self {
        workspace
            .shell("openssl req -x509 -newkey rsa:2048 -nodes -keyout ../key -out ../certificate -subj /CN=issuer");
        let certificate = workspace.shell("grep -v ^- ../certificate | tr -d '\\n'");
        let encode = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
        let access = json!([{"type": "repository", "name": repository, "actions": ["pull", "push"]}]);
        let claims = json!({"iss": "issuer", "sub": "n", "aud": "service", "exp": 1u64 << 33, "access": access});
        let signed =
            format!("{}.{}", encode(json!({"typ": "JWT", "alg": "RS256", "x5c": [certificate]})), encode(claims));
        let signature =
            workspace.shell(&format!("printf {signed} | openssl dgst -sha256 -sign ../key | basenc -w0 --base64url"));
        let token = format!("{signed}.{}", signature.trim_end_matches('='));
        tokens.put("/token", json!({"token": token}).to_string());

        let auth = json!({"realm": format!("{}/token", tokens.url), "service": "service", "issuer": "issuer", "rootcertbundle": "certificate"});
        Self::serve(workspace, json!({"token": auth}), token, repository)
    }

    /// It lets in anyone.
    pub fn open(workspace: &Workspace) -> Self {
        Self::serve(workspace, json!({}), String::new(), "")
    }

    fn serve(workspace: &Workspace, auth: Value, token: String, repository: &'static str) -> Self {
        let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let storage = json!({"filesystem": {"rootdirectory": workspace.home.path().join("registry")}});
        let settings = json!({"version": "0.1", "storage": storage, "http": {"addr": host}, "auth": auth});
        workspace.write("../registry.yml", &settings.to_string());
        let mut command = Command::new("docker-registry");
        command
            .args(["serve", "registry.yml"])
            .current_dir(workspace.home.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let registry = Self { process: command.spawn().unwrap(), host, token, repository };
        wait_until(|| TcpStream::connect(&registry.host).is_ok());
        registry
    }

    fn push(&self, kind: &str, bytes: &[u8]) {
        let (base, bearer) = (format!("http://{}/v2/{}", self.host, self.repository), format!("Bearer {}", self.token));
        let url = match kind {
            INDEX => format!("{base}/manifests/1.0"),
            MANIFEST => format!("{base}/manifests/sha256:{}", sha256(bytes)),
            _ => {
                let started =
                    ureq::post(format!("{base}/blobs/uploads/")).header("Authorization", &bearer).send_empty().unwrap();
                format!("{}&digest=sha256:{}", started.headers()["Location"].to_str().unwrap(), sha256(bytes))
            }
        };
        ureq::put(url).header("Authorization", &bearer).content_type(kind).send(bytes).unwrap();
    }
}

#[test]
fn an_image_is_pulled_by_tag_or_digest_with_a_token() {
    let (workspace, tokens) = (Workspace::new(&[]), Server::start());
    let (registry, blobs) = (Registry::start(&workspace, &tokens, "team/image"), write_layout(&workspace));
    blobs.iter().for_each(|(kind, bytes)| registry.push(kind, bytes));
    let login = BASE64_STANDARD.encode("n:sesame");
    tokens.state.lock().unwrap().needs_authorization = Some(format!("Basic {login}"));

    use_image(&workspace, &format!("{}/team/image:1.0", registry.host));
    workspace.forge("build :g").exits(5).says("docker login");
    workspace.write("../.docker/config.json", &json!({"auths": {&registry.host: {"auth": login}}}).to_string());
    assert_eq!(workspace.made(), SEEN);
    assert!(tokens.state.lock().unwrap().requests.last().unwrap().contains("scope=repository%3Ateam%2Fimage%3Apull"));
    assert!(!workspace.read("forge.lock").contains("127.0.0.1"));

    use_image(&workspace, &format!("team/image@sha256:{}", sha256(&blobs.last().unwrap().1)));
    workspace.user_settings(&format!("[mirrors]\noci = 'http://{}'", registry.host));
    workspace.forge("build :g").exits(0).ran(&[]);
    use_image(&workspace, "team/image:2.0");
    workspace.forge("build :g").exits(2).says("the registry has no image team/image:2.0");
}

#[test]
fn an_identity_token_is_exchanged_whether_docker_or_its_helper_keeps_it() {
    let (workspace, tokens) = (Workspace::new(&[]), Server::start());
    let registry = Registry::start(&workspace, &tokens, "team/image");
    write_layout(&workspace).iter().for_each(|(kind, bytes)| registry.push(kind, bytes));
    use_image(&workspace, &format!("{}/team/image:1.0", registry.host));
    let helper = format!(
        "#!/bin/sh\n[ $(cat) = {} ] && echo '{{\"Username\": \"<token>\", \"Secret\": \"refresher\"}}'",
        registry.host
    );
    workspace.write("../bin/docker-credential-own", &helper);
    let lock = || {
        let path = format!("{}:{PATH}", workspace.path("../bin").display());
        workspace.run(workspace.command("lock --update").env("PATH", path))
    };
    let stored =
        json!({"auths": {&registry.host: {"auth": BASE64_STANDARD.encode("n:"), "identitytoken": "refresher"}}});
    for config in [stored, json!({"credsStore": "own"})] {
        workspace.write("../.docker/config.json", &config.to_string());
        lock().exits(0);
        let request = tokens.state.lock().unwrap().requests.pop().unwrap();
        assert!(
            request.starts_with("POST /token") && request.contains("grant_type=refresh_token&refresh_token=refresher")
        );
    }
    tokens.state.lock().unwrap().needs_authorization = Some("another".into());
    assert!(
        !lock().exits(5).says("forge sent Docker's identity token").says("docker login").stderr.contains("refresher")
    );
}

#[test]
fn a_registry_gets_no_other_hosts_login_and_a_redirect_no_identity_token() {
    let (workspace, registry, other) = (Workspace::new(&[]), Server::start(), Server::start());
    let challenge = |realm: &str| {
        let head = format!("401 No\r\nWWW-Authenticate: Bearer realm=\"{realm}/token\"");
        registry.state.lock().unwrap().heads.insert("/v2/".into(), head);
    };
    use_image(&workspace, &format!("{}/image:1.0", registry.host()));
    workspace.user_settings(&format!("[credentials.'{}']\nheaders = {{ x-key = 'sesame' }}", other.host()));
    challenge(&other.url);
    workspace.forge("build :g").exits(2);

    challenge(&registry.url);
    registry.state.lock().unwrap().heads.insert("/token".into(), format!("307 Go\r\nLocation: {}/token", other.url));
    workspace
        .write("../.docker/config.json", &json!({"auths": {registry.host(): {"identitytoken": "sesame"}}}).to_string());
    workspace.forge("build :g").exits(5).says("redirects a POST");
    let requests = other.state.lock().unwrap().requests.concat();
    assert!(requests.contains("GET /token") && !requests.contains("sesame"), "{requests}");
}

#[test]
fn each_of_docker_hubs_names_leads_to_its_api_or_to_the_mirror() {
    let hub: oci_spec::distribution::Reference = "image".parse().unwrap();
    let (workspace, tokens, proxy) = (Workspace::new(&[]), Server::start(), Server::start());
    let registry = Registry::start(&workspace, &tokens, "library/image");
    write_layout(&workspace).iter().for_each(|(kind, bytes)| registry.push(kind, bytes));
    // The proxy keeps every request on this machine.
    let lock = || workspace.run(workspace.command("lock --update").env("https_proxy", &proxy.url));

    use_image(&workspace, &format!("{}/image:1.0", hub.registry()));
    lock().exits(5).says("through the proxy");
    let request = proxy.state.lock().unwrap().requests.pop().unwrap();
    assert!(request.starts_with(&format!("CONNECT {}:443 ", hub.resolve_registry())), "{request}");
    use_image(&workspace, "misspelt.tar");
    lock().exits(2).says("is not the name of an image");

    workspace.user_settings(&format!("[mirrors]\noci = 'http://{}'", registry.host));
    for host in ["", &format!("{}/", hub.registry()), &format!("{}/library/", hub.resolve_registry())] {
        use_image(&workspace, &format!("{host}image:1.0"));
        lock().exits(0);
    }
}

#[test]
fn a_host_that_is_no_registry_is_called_so_and_the_settings_lead_to_the_api() {
    let (workspace, tokens, site) = (Workspace::new(&[]), Server::start(), Server::start());
    let complaint = format!("{} does not speak the registry API", site.host());
    use_image(&workspace, &format!("{}/image:1.0", site.host()));
    workspace.forge("build :g").exits(2).says(&complaint).says("[mirrors]");
    ["/v2/", "/v2/image/manifests/1.0"].iter().for_each(|path| site.put(path, "<html>Welcome</html>"));
    workspace.forge("build :g").exits(2).says(&complaint);

    let registry = Registry::start(&workspace, &tokens, "library/image");
    write_layout(&workspace).iter().for_each(|(kind, bytes)| registry.push(kind, bytes));
    tokens.state.lock().unwrap().needs_authorization = Some(format!("Basic {}", BASE64_STANDARD.encode("n:sesame")));
    let host = &registry.host;
    workspace.user_settings(&format!(
        "[mirrors]\noci = 'http://{host}'\n[credentials.'{host}']\nusername = 'n'\npassword = 'sesame'"
    ));
    use_image(&workspace, "image:1.0");
    assert_eq!(workspace.made(), SEEN);
    use_image(&workspace, &format!("{host}/library/image:1.0"));
    workspace.forge("build :g").exits(0).ran(&[]);
}

#[test]
fn excluding_hidden_files_brings_no_deleted_file_back() {
    let workspace = Workspace::new(&[]);
    write_layout(&workspace);
    use_image(&workspace, "layout");
    workspace.replace("BUILD.forge", "image = ", "exclude = ['**/.*', '/data/kept'], image = ");
    assert_eq!(workspace.made(), "/data/opaque /data/opaque/new yes\n");
}

#[test]
fn a_layout_is_the_same_toolchain_as_a_folder_and_as_an_archive() {
    let workspace = Workspace::new(&[]);
    let blobs = write_layout(&workspace);
    use_image(&workspace, "layout");
    assert_eq!(workspace.made(), SEEN);
    workspace.shell("tar -C layout -cf layout.tar .");
    use_image(&workspace, "layout.tar");
    workspace.forge("build :g --offline --locked").exits(0).ran(&[]);

    workspace.write(&format!("layout/blobs/sha256/{}", sha256(&blobs[1].1)), "other");
    use_image(&workspace, "layout");
    workspace.forge("build :g").exits(1).says("has another SHA-256");
}

#[test]
fn a_promoted_index_keeps_its_other_architectures() {
    let workspace = Workspace::new(&[]);
    let mut registry = Registry::open(&workspace);
    registry.repository = "image";
    let blobs = write_layout(&workspace);
    blobs.iter().for_each(|(kind, bytes)| registry.push(kind, bytes));
    let (host, index) = (&registry.host, sha256(&blobs.last().unwrap().1));
    let push = |name| {
        format!("oci_push(name = '{name}', image = ':t', repository = '{host}/{name}', tags = ['stable', 'manual'])\n")
    };
    workspace.write(
        "BUILD.forge",
        &format!("oci_toolchain(name = 't', image = '{host}/image:1.0')\n{}{}", push("image"), push("other")),
    );
    assert!(!workspace.forge("run :image").prints(&format!("{host}/image@sha256:{index}\n")).stderr.contains("manual"));
    workspace.forge("run :other").exits(0).says("only this machine's architecture");
}
