//! Opens connections to a gRPC server: with TLS and a client certificate, and through a proxy.

use forge_network::{Proxy, root_cause};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::RemoteOptions;

/// The HTTP/2 flow-control window of a stream: enough to fill a fast network that has 30 ms of delay.
pub(super) const WINDOW: u32 = 4 << 20;

pub(super) struct Connector {
    endpoint: Endpoint,
    pub proxy: Option<Proxy>,
    /// gRPC needs HTTP/2 from end to end, so even a server without TLS is reached by `CONNECT`.
    tunnel: Option<Tunnel<HttpConnector>>,
}

impl Connector {
    pub fn new(options: &RemoteOptions) -> Result<Self, String> {
        let RemoteOptions { address, credentials, authority, .. } = options;
        let url = address.as_http()?;
        let proxy = Proxy::for_server(&url)?;
        let mut tunnel = None;
        if let Some(proxy) = &proxy {
            let (uri, login) = proxy.for_a_tunnel()?;
            let mut tcp = HttpConnector::new();
            tcp.set_nodelay(true);
            let plain = Tunnel::new(uri, tcp);
            tunnel = Some(match login {
                Some(login) => plain.with_auth(login),
                None => plain,
            });
        }

        // The port is always written, since a tunnel's default is 443 for either scheme.
        let host = url.host_str().unwrap_or_default();
        let uri = format!("{}://{host}:{}", url.scheme(), url.port_or_known_default().unwrap_or_default());
        let mut endpoint = Endpoint::from_shared(uri).map_err(|error| root_cause(&error))?;
        if address.has_tls() {
            let mut tls = match authority {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            if let Some(pem) = credentials.certificate().map_err(|error| error.to_string())? {
                tls = tls.identity(Identity::from_pem(&pem, &pem));
            }
            let unusable = |why| format!("cannot use `remote_ca`, `client_certificate` or `client_key`: {why}");
            endpoint = endpoint.tls_config(tls).map_err(|error| unusable(root_cause(&error)))?;
        }
        let endpoint = endpoint.initial_stream_window_size(WINDOW).initial_connection_window_size(4 * WINDOW);
        Ok(Self { endpoint, proxy, tunnel })
    }

    /// A connection that is opened by its first call.
    pub fn channel(&self) -> Channel {
        match &self.tunnel {
            Some(tunnel) => self.endpoint.connect_with_connector_lazy(tunnel.clone()),
            None => self.endpoint.connect_lazy(),
        }
    }
}
