//! The places where AWS's tools find keys, against MinIO. Every service that hands out keys is a mock on loopback.

use std::process::Command;

use serde_json::json;

use super::{RAN, machine};
use crate::http::Server;
use crate::servers::CacheServer;
use crate::workspace::Workspace;

/// MinIO, and a mock of STS and of the metadata services that gives out its keys.
struct Cloud {
    minio: CacheServer,
    services: Server,
    secret: String,
}

impl Cloud {
    fn start() -> Self {
        let (minio, services) = (CacheServer::minio(), Server::start());
        let secret = minio.variables.iter().find(|(name, _)| *name == "AWS_SECRET_ACCESS_KEY").unwrap().1.clone();
        // MinIO's own STS makes keys with a session token, which the mock passes on.
        let answer = machine().shell(&format!(
            "curl -sSf --aws-sigv4 aws:amz:us-east-1:sts -u tester:{secret} -d 'Action=AssumeRole&Version=2011-06-15' http://{}/",
            minio.address
        ));
        services.put("/", answer.replace("AssumeRole", "AssumeRoleWithWebIdentity"));
        let field = |name: &str| answer.split_once(&format!("<{name}>")).unwrap().1.split_once('<').unwrap().0;
        let keys = json!({
            "Code": "Success",
            "AccessKeyId": field("AccessKeyId"),
            "SecretAccessKey": field("SecretAccessKey"),
            "Token": field("SessionToken"),
            "Expiration": field("Expiration"),
        });
        services.put("/container", keys.to_string());
        services.put("/latest/meta-data/iam/security-credentials/", "role");
        services.put("/latest/meta-data/iam/security-credentials/role", keys.to_string());
        let token = "200 OK\r\nx-aws-ec2-metadata-token-ttl-seconds: 600";
        services.state.lock().unwrap().heads.insert("/latest/api/token".into(), token.into());
        Self { minio, services, secret }
    }

    /// A command that has every endpoint, and no keys.
    fn command(&self, workspace: &Workspace, arguments: &str) -> Command {
        let mut forge = workspace.command(arguments);
        forge.env("AWS_ENDPOINT_URL_S3", format!("http://{}", self.minio.address));
        forge
            .env("AWS_ENDPOINT_URL_STS", &self.services.url)
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.services.url);
        forge
    }

    /// Lets `forge` find the keys in that `way`.
    fn log_in(&self, way: &str, workspace: &Workspace, forge: &mut Command) {
        match way {
            "profile" => {
                let keys = format!("[ci]\naws_access_key_id = tester\naws_secret_access_key = {}", self.secret);
                workspace.write("../.aws/credentials", &keys);
                workspace
                    .write("../.aws/config", &format!("[profile ci]\nendpoint_url = http://{}", self.minio.address));
                forge.env("AWS_PROFILE", "ci").env_remove("AWS_ENDPOINT_URL_S3").env("https_proxy", &self.services.url);
            }
            "web identity" => {
                workspace.write("../token", "the-pods-token");
                forge.env("AWS_WEB_IDENTITY_TOKEN_FILE", workspace.path("../token"));
                forge.env("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/ci");
            }
            "container" => {
                _ = forge.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{}/container", self.services.url))
            }
            "instance" => workspace.user_settings("aws_instance_role = true"),
            _ => _ = forge.env("AWS_EC2_METADATA_DISABLED", "false"),
        }
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.services.state.lock().unwrap().requests)
    }
}

const WAYS: [&str; 5] = ["profile", "web identity", "container", "instance", "instance, by a variable"];
const WITH_THE_CACHE: &str = "build --remote-upload --remote-cache s3://bucket/team";

#[test]
fn the_cache_finds_its_keys_in_each_way() {
    let cloud = Cloud::start();
    for (number, way) in WAYS.into_iter().enumerate() {
        let workspace = machine();
        let mut forge = cloud.command(&workspace, WITH_THE_CACHE);
        cloud.log_in(way, &workspace, &mut forge);
        workspace.run(&mut forge).exits(0).warns_of_the_remote(0).ran(if number == 0 { RAN } else { &[] });
        let requests = cloud.take_requests();
        assert_eq!(
            requests.iter().filter(|it| it.contains("the-pods-token")).count(),
            usize::from(way == "web identity")
        );
    }
}

#[test]
fn a_private_dvc_remote_finds_its_keys_in_each_way() {
    let cloud = Cloud::start();
    let checkout = |remote: &str| {
        let rule = format!("pointer_files(name = 'data', srcs = ['a.dvc'], format = 'dvc', remote = '{remote}')");
        let workspace = Workspace::new(&[("BUILD.forge", &rule)]);
        let md5 = crate::pointers::md5(&workspace, "private");
        workspace.write("a.dvc", &format!("outs:\n- md5: {md5}\n  path: a\n"));
        (workspace, md5)
    };
    let (first, md5) = checkout("s3://bucket/dvc");
    first.shell(&format!(
        "curl -sSf --aws-sigv4 aws:amz:us-east-1:s3 -u tester:{} -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -T ../text \
        http://{}/bucket/dvc/{}",
        cloud.secret,
        cloud.minio.address,
        crate::pointers::place(&md5)
    ));
    first
        .run(&mut cloud.command(&first, "build :data"))
        .exits(5)
        .says("403")
        .says("forge found no keys: set AWS_PROFILE");
    for way in WAYS {
        let (workspace, _) = checkout("s3://bucket/dvc");
        let mut forge = cloud.command(&workspace, "build :data");
        cloud.log_in(way, &workspace, &mut forge);
        workspace.run(&mut forge).exits(0);
        assert_eq!(workspace.read("forge-out/data/a"), "private");
    }

    cloud.take_requests();
    let (hostile, _) = checkout(&format!("s3://{}#/x", cloud.services.host()));
    let mut forge = cloud.command(&hostile, "build :data");
    cloud.log_in("profile", &hostile, &mut forge);
    hostile.run(&mut forge).exits(5).says("the name of a bucket");
    assert_eq!(cloud.take_requests(), [""; 0]);
}

#[test]
fn the_instances_role_is_not_asked_for_unless_the_user_turns_it_on() {
    let (cloud, workspace) = (Cloud::start(), machine());
    workspace.run(&mut cloud.command(&workspace, WITH_THE_CACHE)).exits(0).says("`aws_instance_role = true`");
    workspace.write("forge.toml", "aws_instance_role = true");
    workspace.run(&mut cloud.command(&workspace, WITH_THE_CACHE)).exits(2).says("cannot hold `aws_instance_role`");
    assert_eq!(cloud.take_requests(), [""; 0]);
}

#[test]
fn a_refusal_names_where_the_keys_came_from_and_shows_none() {
    let mut cloud = Cloud::start();
    cloud.secret = "the-wrong-key".into();
    cloud.services.state.lock().unwrap().needs_authorization = Some("nobody has this".into());
    for (way, complaint) in [
        ("profile", "the keys were from the AWS profile `ci`"),
        ("web identity", "cannot get keys from the web identity of AWS_ROLE_ARN"),
    ] {
        let workspace = machine();
        let mut forge = cloud.command(&workspace, WITH_THE_CACHE);
        cloud.log_in(way, &workspace, &mut forge);
        let outcome = workspace.run(&mut forge);
        outcome.exits(0).ran(RAN).says("s3://bucket/team").says(complaint);
        assert!(!outcome.stderr.contains("the-wrong-key") && !outcome.stderr.contains("the-pods-token"));
    }
}
