//! Whether the mirrors answer.

use std::time::Duration;

use url::Url;

use crate::debian::Repository;
use crate::download::below;
use crate::outside::host_of;
use crate::settings::USER_SETTINGS;
use crate::{Client, Fault, Result};

const PATIENCE: Duration = Duration::from_secs(10);

impl Client {
    /// What each mirror is for, and its host if it answers.
    pub fn survey(&self) -> [(&'static str, Result<String>); 2] {
        let debian = Repository::distribution(self, "", &[]).map(|it| it.requests("dists/").remove(0).url);
        let pypi = self.python_index().map(|index| below(&index, "pip/"));
        [("Debian", debian), ("Python", pypi)].map(|(kind, url)| (kind, url.and_then(|url| self.reach(&url))))
    }

    /// Any answer will do, since a mirror need not list its folders.
    fn reach(&self, url: &Url) -> Result<String> {
        let answer = match url.to_file_path().ok().filter(|_| url.scheme() == "file") {
            Some(path) => path.with_file_name("").metadata().map(drop).map_err(|error| error.to_string()),
            None => self
                .agent()
                .head(url.as_str())
                .config()
                .timeout_global(Some(PATIENCE))
                .build()
                .call()
                .map(drop)
                .map_err(|error| error.to_string()),
        };
        let hint = format!("check the network, or name another server under `[mirrors]` in {USER_SETTINGS}");
        answer
            .map(|()| host_of(url).to_owned())
            .map_err(|why| Fault::Machine.error(format!("{} does not answer: {why}", host_of(url)), hint))
    }
}
