//! Checks whether the mirrors answer, for `forge doctor`.

use std::time::Duration;

use reqwest::Method;
use url::Url;

use crate::context::host_of;
use crate::debian::Repository;
use crate::download::below;
use crate::http::Call;
use crate::settings::USER_SETTINGS;
use crate::{Client, Fault, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

impl Client {
    /// Sends a request to the Debian mirror and to the Python index. Gives what each is for, and its host if it
    /// answers.
    pub fn survey(&self) -> [(&'static str, Result<String>); 2] {
        let debian = Repository::distribution(self, "", &[]).map(|it| it.requests("dists/").remove(0).url);
        let pypi = self.python_index().map(|index| below(&index, "pip/"));
        [("Debian", debian), ("Python", pypi)].map(|(kind, url)| (kind, url.and_then(|url| self.reach(&url))))
    }

    /// Gives the host of `url` if it answers. Any status will do, since a mirror need not list its folders.
    fn reach(&self, url: &Url) -> Result<String> {
        let answer = if url.scheme() == "file"
            && let Ok(path) = url.to_file_path()
        {
            path.with_file_name("").metadata().map(drop).map_err(|error| error.to_string())
        } else {
            let call = Call { method: Method::HEAD, timeout: Some(TIMEOUT), ..Call::default() };
            self.send("a check of the mirror", url, call).map(drop)
        };
        let hint = format!("check the network, or name another server under `[mirrors]` in {USER_SETTINGS}");
        answer
            .map(|()| host_of(url).to_owned())
            .map_err(|why| Fault::Machine.error(format!("{} does not answer: {why}", host_of(url)), hint))
    }
}
