//! What every client of forge needs in order to reach a server: the way through a proxy, and a login.
//!
//! | Module        | Job                                                                |
//! |---------------|--------------------------------------------------------------------|
//! | `proxy`       | Reads `http_proxy` and its like, and makes clients that follow them |
//! | `credentials` | A login from the user's settings                                   |
//! | `bucket`      | Opens an S3 bucket                                                 |
//! | `aws`         | Finds the keys, the region and the server as AWS's own tools do    |

mod aws;
mod bucket;
mod credentials;
mod proxy;

use url::{Host, Url};

pub use bucket::{Bucket, BucketOptions, ObjectUrls};
pub use credentials::{Credentials, Login};
pub use proxy::{Proxy, http_client};

/// The innermost cause is the one that says what happened. The others only say that a request failed, and may show its URL.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// Whether nobody on the network can read what is sent to `server`: it has TLS, or is on this machine with no proxy between.
pub fn is_private(server: &Url) -> bool {
    server.scheme() == "https" || (is_this_machine(server) && matches!(Proxy::for_server(server), Ok(None)))
}

pub fn is_this_machine(server: &Url) -> bool {
    match server.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    }
}

/// A variable of forge's environment. An empty one counts as unset, since that is how a script turns one off.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
