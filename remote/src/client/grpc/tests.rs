//! The client against a mock of a server that is not forge's.

use std::sync::Arc;
use std::time::Duration;

use tonic::transport::server::{Server, TcpIncoming};

use super::*;
use crate::wire::reapi::action_cache_server::{ActionCache, ActionCacheServer};
use crate::wire::reapi::capabilities_server::{Capabilities, CapabilitiesServer};

/// Like NativeLink, it has capabilities for any instance, and an action cache only for those that are set up.
struct WithFixedInstances;

#[tonic::async_trait]
impl Capabilities for WithFixedInstances {
    async fn get_capabilities(
        &self,
        _: Request<reapi::GetCapabilitiesRequest>,
    ) -> Result<Response<reapi::ServerCapabilities>, Status> {
        let cache = reapi::CacheCapabilities {
            digest_functions: vec![number_of(DigestFunction::Blake3)],
            ..Default::default()
        };
        Ok(Response::new(reapi::ServerCapabilities { cache_capabilities: Some(cache), ..Default::default() }))
    }
}

#[tonic::async_trait]
impl ActionCache for WithFixedInstances {
    async fn get_action_result(
        &self,
        request: Request<reapi::GetActionResultRequest>,
    ) -> Result<Response<reapi::ActionResult>, Status> {
        match request.get_ref().instance_name.as_str() {
            "main" | "main/known" => Err(Status::not_found("no such action")),
            _ => Err(Status::internal("the instance is not configured")),
        }
    }

    async fn update_action_result(
        &self,
        _: Request<reapi::UpdateActionResultRequest>,
    ) -> Result<Response<reapi::ActionResult>, Status> {
        Err(Status::permission_denied("it is read-only"))
    }
}

#[test]
fn a_namespace_without_an_instance_of_its_own_shares_the_main_one() {
    let transport = Transport::new(Duration::from_secs(60), Arc::default()).unwrap();
    let incoming = transport.runtime.block_on(async { TcpIncoming::bind("127.0.0.1:0".parse().unwrap()) }).unwrap();
    let options = RemoteOptions {
        address: format!("grpc://{}/main", incoming.local_addr().unwrap()).parse().unwrap(),
        credentials: Default::default(),
        login_hint: String::new(),
        authority: None,
        bucket: Default::default(),
        idle_timeout: Duration::ZERO,
        uploads: false,
        retry_window: Duration::ZERO,
    };
    let server = Server::builder().add_service(CapabilitiesServer::new(WithFixedInstances));
    transport
        .runtime
        .spawn(server.add_service(ActionCacheServer::new(WithFixedInstances)).serve_with_incoming(incoming));

    let client = Grpc::new(&options, transport).unwrap();
    for (namespace, instance) in [("pr-1", "main"), ("known", "main/known")] {
        let keyspace = Keyspace { function: DigestFunction::Blake3, namespace: &namespace.parse().unwrap() };
        assert_eq!(client.instance(keyspace).unwrap().name, instance);
        assert!(matches!(client.get(keyspace, &Key::of(&"any")), Ok(Fetched::Absent)));
    }
}
