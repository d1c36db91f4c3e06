//! Which of the user's credentials a request may carry.
//!
//! A checkout chooses URLs, in its BUILD files and its `forge.toml`. It must not get a login sent in the clear by writing
//! `http` for `https`. So a login goes without TLS only to this machine, or to a server that the user has named so.

use forge_network::Credentials;
use url::Url;

use crate::Client;
use crate::context::host_of;
use crate::settings::USER_SETTINGS;

impl Client {
    /// Those of the settings for the host of `url`, if they may be sent there.
    pub(crate) fn credentials_for(&self, url: &Url) -> Option<&Credentials> {
        let with_scheme = self.site.credentials.get(&scheme_and_host(url));
        with_scheme.or(self.site.credentials.get(host_of(url)).filter(|_| self.may_send_login(url)))
    }

    pub(crate) fn may_send_login(&self, url: &Url) -> bool {
        forge_network::is_private(url) || self.is_named_by_the_user(url)
    }

    /// What to do about a server that has refused a request.
    pub(crate) fn login_hint(&self, url: &Url) -> String {
        if self.may_send_login(url) {
            return format!("set `[credentials.\"{}\"]` in {USER_SETTINGS}", host_of(url));
        }
        let server = scheme_and_host(url);
        format!("use https, since no login is sent without TLS unless {USER_SETTINGS} has `[credentials.\"{server}\"]`")
    }

    /// In their own settings, or in those of the machine's pip or apt.
    fn is_named_by_the_user(&self, url: &Url) -> bool {
        let of_pip = self.pips_index.get().into_iter().flatten();
        let of_apt = self.apts_mirrors.get().into_iter().flatten();
        let mut named = self.site.mirrors.users_own.iter().chain(of_pip).chain(of_apt);
        self.site.credentials.contains_key(&scheme_and_host(url))
            || named.any(|text| Url::parse(text.trim()).is_ok_and(|named| named.origin() == url.origin()))
    }
}

fn scheme_and_host(url: &Url) -> String {
    format!("{}://{}", url.scheme(), host_of(url))
}
