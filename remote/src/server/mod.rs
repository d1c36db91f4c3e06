//! `forge cache serve`: one port that speaks the Remote Execution API and the HTTP protocols of other build tools.

mod access;
mod byte_stream;
mod disk_store;
mod error;
mod folders;
mod grpc;
mod http;
mod metrics;
mod results;
#[cfg(test)]
mod tests;
mod transfer;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::service::Routes;
use tower::ServiceExt;

pub use self::access::{Access, Tokens};
use self::disk_store::DiskStore;
use self::metrics::Metrics;

/// For how long a client may keep the server waiting for a handshake, a request's head or the next piece of an upload.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// For how long the requests under way may go on after the server is told to stop.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The HTTP/2 flow-control window of a connection, which limits how much of one client's uploads is in memory.
const WINDOW: u32 = 4 << 20;

pub struct Options {
    pub directory: PathBuf,
    pub listen: SocketAddr,
    pub size_limit: u64,
    pub access: Access,
    pub tls: Option<Tls>,
}

/// The server's certificate and key.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl Tls {
    /// Reads a certificate chain and its private key, both in PEM.
    pub fn new(certificates: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        if chain.is_empty() {
            return Err("the certificate's file holds none in PEM".into());
        }
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key's file holds no unencrypted key in PEM")?;
        let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
        let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.and_then(|config| config.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|error| format!("the certificate and the key cannot be used: {error}"))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }
}

/// The state that all requests share.
struct Shared {
    disk_store: DiskStore,
    access: Access,
    metrics: Metrics,
}

pub struct Server {
    listener: std::net::TcpListener,
    shared: Arc<Shared>,
    tls: Option<Tls>,
}

impl Server {
    /// Opens the disk store and binds the port. Nothing is served until [`Self::run`].
    pub fn open(options: Options) -> io::Result<Self> {
        let Options { directory, listen, size_limit, access, tls } = options;
        // Each client takes a descriptor, and each transfer another.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most).ok();
        let disk_store = DiskStore::open(&directory, size_limit)?;
        let listener = std::net::TcpListener::bind(listen)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {listen}: {error}")))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, shared: Arc::new(Shared { disk_store, access, metrics: Metrics::default() }), tls })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until `stop` is set, and then lets the requests under way end.
    pub fn run(self, stop: &AtomicBool) -> io::Result<()> {
        tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
            let listener = TcpListener::from_std(self.listener)?;
            let connections = GracefulShutdown::new();
            let routes = grpc::routes(&self.shared);
            while !stop.load(Ordering::Relaxed) {
                let Ok(accepted) = timeout(CHECK_INTERVAL, listener.accept()).await else { continue };
                // File descriptors may have run out, and come back as other connections close.
                let Ok((stream, _)) = accepted else {
                    tokio::time::sleep(CHECK_INTERVAL).await;
                    continue;
                };
                stream.set_nodelay(true).ok();
                let shared = self.shared.clone();
                let routes = routes.clone();
                let tls = self.tls.clone();
                let watcher = connections.watcher();
                tokio::spawn(async move {
                    let Some(Tls(acceptor)) = tls else { return serve(stream, shared, routes, watcher).await };
                    if let Ok(Ok(stream)) = timeout(IDLE_TIMEOUT, acceptor.accept(stream)).await {
                        serve(stream, shared, routes, watcher).await;
                    }
                });
            }
            drop(listener);
            timeout(GRACE_PERIOD, connections.shutdown()).await.ok();
            Ok(())
        })
    }
}

/// Serves one connection. The content type of each request says whether it is gRPC or plain HTTP.
async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    shared: Arc<Shared>,
    routes: Routes,
    watcher: Watcher,
) {
    let connections = shared.metrics.connections.clone();
    let service = tower::service_fn(move |request: axum::http::Request<_>| {
        let shared = shared.clone();
        let routes = routes.clone();
        let request = request.map(Body::new);
        async move {
            let content_type = request.headers().get(CONTENT_TYPE);
            let is_grpc = content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
            let response = if is_grpc {
                routes.oneshot(request).await?.map(Body::new)
            } else {
                http::answer(&shared, request).await
            };
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let mut http2 = builder.http2();
    http2.timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT).keep_alive_timeout(IDLE_TIMEOUT);
    http2.initial_stream_window_size(WINDOW / 2).initial_connection_window_size(WINDOW).max_concurrent_streams(512);
    connections.inc();
    // A broken connection is not reported here, since its client reports it.
    watcher.watch(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))).await.ok();
    connections.dec();
}
