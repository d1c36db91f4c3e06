//! The proxies that the environment names, read as curl's manual has it under "ENVIRONMENT".

use std::fmt;

use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use url::Url;

use crate::variable;

/// The variables that may name the proxy, the strongest first. `HTTP_PROXY` is not among them, since a web server sets it
/// from a request's header for the programs that it runs.
const FOR_HTTP: [&str; 3] = ["http_proxy", "all_proxy", "ALL_PROXY"];
const FOR_HTTPS: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];

/// The proxy for one server. It shows as a phrase for messages, without its password.
pub struct Proxy {
    variable: &'static str,
    url: Url,
}

impl Proxy {
    /// The proxy through which requests to `server` go, if any. Fails if its variable holds no proxy's URL.
    pub fn for_server(server: &Url) -> Result<Option<Self>, String> {
        Self::chosen_by(variable, server)
    }

    fn chosen_by(variable: impl Fn(&str) -> Option<String>, server: &Url) -> Result<Option<Self>, String> {
        let names: &[&'static str] = if server.scheme() == "https" { &FOR_HTTPS } else { &FOR_HTTP };
        let Some((name, value)) = names.iter().find_map(|name| Some((*name, variable(name)?))) else { return Ok(None) };
        if is_exempt(server, &variable("no_proxy").or_else(|| variable("NO_PROXY")).unwrap_or_default()) {
            return Ok(None);
        }
        let with_scheme = if value.contains("://") { value } else { format!("http://{value}") };
        match Url::parse(&with_scheme) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Some(Self { variable: name, url })),
            _ => Err(format!("`{name}` is not the URL of an HTTP proxy, such as http://proxy.example.com:3128")),
        }
    }

    /// Where to ask for a tunnel, and the `Proxy-Authorization` header for that.
    pub fn for_a_tunnel(&self) -> Result<(Uri, Option<HeaderValue>), String> {
        let matcher = Matcher::builder().all(self.url.as_str()).build();
        match matcher.intercept(&Uri::from_static("http://server")) {
            Some(proxy) if self.url.scheme() == "http" => Ok((proxy.uri().clone(), proxy.basic_auth().cloned())),
            _ => Err(format!("gRPC needs an http:// proxy, and `{}` names another kind", self.variable)),
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = &self.url[url::Position::BeforeHost..url::Position::AfterPort];
        write!(f, "the proxy {host} of `{}`, which `no_proxy` can bypass", self.variable)
    }
}

/// Whether `server` is on the `list` of `no_proxy`: hosts, domains, addresses and CIDR ranges, or `*` alone.
fn is_exempt(server: &Url, list: &str) -> bool {
    let entries = Vec::from_iter(list.split([',', ' ', '\t']).map(|entry| entry.trim_end_matches('.').to_lowercase()));
    let matcher = Matcher::builder().all("http://proxy").no(entries.join(",")).build();
    let host = server.host_str().unwrap_or_default().trim_end_matches('.');
    list.trim() == "*" || format!("http://{host}").parse().is_ok_and(|uri| matcher.intercept(&uri).is_none())
}

/// The start of an HTTP client that uses the proxies, and trusts the machine's certificate authorities.
pub fn http_client() -> reqwest::ClientBuilder {
    let proxy = reqwest::Proxy::custom(|server| Some(Proxy::for_server(server).ok()??.url));
    reqwest::Client::builder().no_proxy().proxy(proxy).user_agent("forge")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variable_used(variables: &[(&str, &str)], server: &str) -> Option<&'static str> {
        let variable = |name: &str| Some(variables.iter().find(|(own, _)| *own == name)?.1.to_owned());
        Proxy::chosen_by(variable, &server.parse().unwrap()).unwrap().map(|proxy| proxy.variable)
    }

    #[test]
    fn each_protocol_has_its_own_variable() {
        let upper = [("HTTP_PROXY", "p:1"), ("HTTPS_PROXY", "p:1")];
        assert_eq!(variable_used(&upper, "http://a"), None);
        assert_eq!(variable_used(&upper, "https://a"), Some("HTTPS_PROXY"));
        let all = [("ALL_PROXY", "p:1"), ("HTTPS_PROXY", "p:1"), ("https_proxy", "p:1")];
        assert_eq!(variable_used(&all, "http://a"), Some("ALL_PROXY"));
        assert_eq!(variable_used(&all, "https://a"), Some("https_proxy"));
    }

    #[test]
    fn no_proxy_has_domains_addresses_and_ranges() {
        let is_direct = |list, server| variable_used(&[("all_proxy", "p:1"), ("NO_PROXY", list)], server).is_none();
        let list = "localhost, .Corp.example other.example,10.0.0.0/8 ,::1";
        for server in ["localhost:9092", "corp.example", "a.b.corp.example.", "x.other.example", "10.1.2.3", "[::1]"] {
            assert!(is_direct(list, &*format!("http://{server}").leak()), "{server}");
        }
        for server in ["http://notcorp.example", "http://11.0.0.1", "http://127.0.0.1"] {
            assert!(!is_direct(list, server), "{server}");
            assert!(is_direct("*", server), "{server}");
        }
    }
}
