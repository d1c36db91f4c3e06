//! Values by path, as Bazel, ccache and sccache (WebDAV) want them, and the server's health and metrics.
//!
//! `/ns/NAME/…` is in that namespace, and any other path in the trusted one. A path that ends in `cas/HASH` is a blob.
//! No path ever reaches the disk: an entry's file is named by a hash.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio::task::block_in_place;

use super::Shared;
use super::access::Right;
use super::disk_store::Name;
use super::error::{ServeError, ServeResult};
use super::transfer::{next_piece, pieces_of};
use crate::sink::Check;
use forge_cache::{DigestFunction, Key, Namespace};

/// How much of a rejected upload is read before the error is sent. A client that is still sending may miss the error.
const MOST_TO_DRAIN: usize = 1 << 20;

/// Answers any request that is not gRPC.
pub(super) async fn answer(shared: &Arc<Shared>, request: Request<Body>) -> Response {
    let (operation, right) = match (request.method().as_str(), request.uri().path()) {
        ("GET" | "HEAD", "/health" | "/healthz") => return health(shared),
        ("GET", "/metrics") => {
            let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            return ([(CONTENT_TYPE, kind)], shared.metrics.text(&shared.disk_store)).into_response();
        }
        ("GET", _) => ("get", Right::Read),
        ("PUT", _) => ("put", Right::Write),
        ("HEAD" | "PROPFIND", _) => ("find", Right::Read),
        _ => ("other", Right::Write),
    };
    let (head, mut body) = request.into_parts();
    let served = serve(shared, &Request::from_parts(head, ()), right, &mut body).await;
    shared.metrics.count("http", operation, served.as_ref().err());
    let error = match served {
        Ok(response) => return response,
        Err(error) => error,
    };
    if !matches!(error, ServeError::TooLarge(_)) {
        tokio::time::timeout(super::GRACE_PERIOD, axum::body::to_bytes(body, MOST_TO_DRAIN)).await.ok();
    }
    let challenge = match error {
        ServeError::Unauthenticated(_) => Some([(WWW_AUTHENTICATE, "Basic realm=\"forge\"")]),
        _ => None,
    };
    (error.http_status(), challenge, format!("{error}\n")).into_response()
}

/// The server is healthy if it can write to its disk.
fn health(shared: &Shared) -> Response {
    match block_in_place(|| std::io::Write::write_all(&mut shared.disk_store.incoming()?, b"ok")) {
        Ok(()) => "ok\n".into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", ServeError::from(error))).into_response(),
    }
}

/// Splits a path into its namespace, the name within that, and the hash if it is the name of a blob.
fn parse(path: &str) -> ServeResult<(Namespace, String, Option<Key>)> {
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    let (namespace, rest) = match &parts[..] {
        ["ns", name, rest @ ..] => (name.parse().map_err(ServeError::Malformed)?, rest),
        rest => (Namespace::default(), rest),
    };
    let blob = match rest {
        _ if rest.contains(&"..") => return Err(ServeError::Malformed("a path cannot hold `..`".into())),
        [.., "cas", hash] => Some(Key::from_hex(hash).ok_or(ServeError::Malformed("a hash is 64 hex digits".into()))?),
        _ => None,
    };
    Ok((namespace, rest.join("/"), blob))
}

async fn serve(shared: &Arc<Shared>, request: &Request<()>, right: Right, body: &mut Body) -> ServeResult<Response> {
    let path = request.uri().path();
    let authorization = request.headers().get(AUTHORIZATION).map(|value| value.as_bytes());
    let (namespace, name, blob) = parse(path)?;
    shared.access.check(authorization, right, &namespace)?;
    let find = || match blob {
        Some(hash) => Ok(Name::Blob(hash)),
        None => block_in_place(|| {
            shared.find_entry(&shared.access.namespaces_to_search(authorization, namespace.clone()), &name)
        }),
    };
    let is_empty_blob = DigestFunction::ALL.iter().any(|function| blob == Some(function.digest(b"").hash));
    match request.method().as_str() {
        "GET" | "HEAD" if is_empty_blob => Ok(Body::empty().into_response()),
        "GET" => {
            let download = shared.download(&find()?, None)?;
            let headers =
                [(CONTENT_LENGTH, download.size.to_string()), (CONTENT_TYPE, "application/octet-stream".into())];
            // A browser must never take what a client stored for a page.
            let no_guessing = [("x-content-type-options", "nosniff")];
            Ok((headers, no_guessing, Body::from_stream(pieces_of(download))).into_response())
        }
        "HEAD" => Ok([(CONTENT_LENGTH, shared.disk_store.touch(&find()?).ok_or(ServeError::Absent)?)].into_response()),
        "PUT" => {
            let size = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
            let (name, check) = match blob {
                Some(hash) => (Name::Blob(hash), Check::hash(hash)),
                None => (Name::entry(&namespace, &name), Check::nothing()),
            };
            let mut upload = shared.upload(name, check, size.unwrap_or(0), false)?;
            let mut pieces = std::mem::take(body).into_data_stream();
            while let Some(piece) = next_piece(&mut pieces).await? {
                upload.write_piece(&piece)?;
            }
            upload.finish().map(|()| StatusCode::CREATED.into_response())
        }
        // A blob cannot be deleted, since it belongs to every namespace.
        "DELETE" if blob.is_none() => {
            shared.disk_store.remove(&Name::entry(&namespace, &name))?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        // Folders are not stored, so every one is said to exist.
        "MKCOL" => Ok(StatusCode::CREATED.into_response()),
        "PROPFIND" if path.ends_with('/') || name.is_empty() => Ok(properties(path, None)),
        "PROPFIND" => Ok(properties(path, Some(shared.disk_store.touch(&find()?).ok_or(ServeError::Absent)?))),
        _ => Err(ServeError::Unsupported),
    }
}

/// The answer to WebDAV's PROPFIND at depth 0 (RFC 4918), for a file of that `size`, or without one for a folder.
fn properties(path: &str, size: Option<u64>) -> Response {
    let own = match size {
        Some(size) => format!("<D:resourcetype/><D:getcontentlength>{size}</D:getcontentlength>"),
        None => "<D:resourcetype><D:collection/></D:resourcetype>".into(),
    };
    let xml = format!(
        "<?xml version=\"1.0\" encoding=\"utf-8\"?><D:multistatus xmlns:D=\"DAV:\"><D:response><D:href>{}</D:href>\
         <D:propstat><D:prop>{own}<D:getlastmodified>{}</D:getlastmodified></D:prop>\
         <D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response></D:multistatus>",
        html_escape::encode_text(path),
        httpdate::fmt_http_date(SystemTime::now()),
    );
    (StatusCode::MULTI_STATUS, [(CONTENT_TYPE, "application/xml; charset=utf-8")], xml).into_response()
}
