//! Which of the user's credentials a request may carry.
//!
//! A checkout chooses URLs, in its BUILD files and its `forge.toml`. It must not get a login sent in the clear by writing
//! `http` for `https`. So a login goes without TLS only to this machine, or to a server that the user has named so.
//! A redirect never carries one: `ureq` drops the header.

use url::{Host, Url};

use crate::context::host_of;
use crate::settings::USER_SETTINGS;
use crate::{Client, Credentials};

impl Client {
    /// Those of the settings for the host of `url`, if they may be sent there.
    pub(crate) fn credentials_for(&self, url: &Url) -> Option<&Credentials> {
        let with_scheme = self.credentials.get(&scheme_and_host(url));
        with_scheme.or(self.credentials.get(host_of(url)).filter(|_| self.may_send_login(url)))
    }

    pub(crate) fn may_send_login(&self, url: &Url) -> bool {
        url.scheme() == "https"
            || (is_this_machine(url) && !self.goes_through_a_proxy(url))
            || self.is_named_by_the_user(url)
    }

    /// What to do about a server that has refused a request.
    pub(crate) fn login_hint(&self, url: &Url) -> String {
        if self.may_send_login(url) {
            return format!("add `[credentials.\"{}\"]` to {USER_SETTINGS}", host_of(url));
        }
        let server = scheme_and_host(url);
        format!("use https, since no login is sent without TLS unless {USER_SETTINGS} has `[credentials.\"{server}\"]`")
    }

    fn goes_through_a_proxy(&self, url: &Url) -> bool {
        let Some(proxy) = self.agent().config().proxy() else { return false };
        !url.as_str().parse().is_ok_and(|uri| proxy.is_no_proxy(&uri))
    }

    /// In their own settings, or in those of the machine's pip or apt.
    fn is_named_by_the_user(&self, url: &Url) -> bool {
        let of_pip = self.pips_index.get().into_iter().flatten();
        let of_apt = self.apts_mirrors.get().into_iter().flatten();
        let mut named = self.mirrors.users_own.iter().chain(of_pip).chain(of_apt);
        self.credentials.contains_key(&scheme_and_host(url))
            || named.any(|text| Url::parse(text.trim()).is_ok_and(|named| named.origin() == url.origin()))
    }
}

fn scheme_and_host(url: &Url) -> String {
    format!("{}://{}", url.scheme(), host_of(url))
}

pub(crate) fn is_this_machine(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    }
}
