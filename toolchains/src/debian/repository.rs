//! An apt repository, and the chain of trust from its signed Release file to its indexes.
//!
//! The layout is that of Debian's wiki page DebianRepository/Format.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use deb822_fast::{Deb822, Paragraph};
use url::Url;

use super::distribution::{Distribution, UBUNTU_PREFIX};
use super::signature;
use crate::download::{Request, below, first_success, parse_url};
use crate::source::is_hex;
use crate::{Client, Error, Fault, FetchContext, File, Result, archive};

pub(crate) struct Repository {
    /// Tried in order.
    mirrors: Vec<Url>,
    /// Ends in `/` for a flat repository, which has no components.
    suite: String,
    components: Vec<String>,
    trust: Trust,
}

pub(super) enum Trust {
    /// The keys that the machine's apt trusts.
    Machine,
    Keys(PathBuf),
    Unsigned,
}

pub(super) struct Release {
    fields: Paragraph,
    folder: Url,
    name: String,
}

/// Each name and SHA-256 in a field whose lines are a hash, a size and a name.
pub(super) fn checksums(field: &str) -> impl Iterator<Item = (&str, &str)> {
    field.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [sha256, _, name] if is_hex(sha256, 64) => Some((name, sha256)),
        _ => None,
    })
}

impl Repository {
    pub fn distribution(client: &Client, suite: &str, components: &[String]) -> Result<Self> {
        let distribution = Distribution::of_suite(suite);
        let mirrors = distribution.mirrors(client);
        if mirrors.is_empty() {
            return Err(
                Fault::Machine.error(format!("no {distribution:?} mirror is set up"), distribution.mirror_hint())
            );
        }
        Ok(Self {
            mirrors: mirrors
                .iter()
                .map(|url| parse_url(url, &format!("the {distribution:?} mirror")))
                .collect::<Result<_>>()?,
            suite: suite.trim_start_matches(UBUNTU_PREFIX).to_owned(),
            components: components.to_vec(),
            trust: distribution.keyring(client).map_or(Trust::Machine, Trust::Keys),
        })
    }

    /// A line of `sources.list`. The path of its key starts at `folder`.
    pub fn parse(line: &str, folder: &Path) -> Result<Self> {
        let wrong = || {
            Fault::Request.error(
                "an entry of `repositories` is malformed",
                "write it as `deb [signed-by=KEY_FILE] URL SUITE COMPONENT...`",
            )
        };
        let rest = line.trim().strip_prefix("deb ").unwrap_or(line).trim_start();
        let (options, rest) =
            rest.strip_prefix('[').map_or(Some(("", rest)), |rest| rest.split_once(']')).ok_or_else(wrong)?;
        let mut trust = Trust::Machine;
        for option in options.split_whitespace() {
            match option.split_once('=').ok_or_else(wrong)? {
                ("signed-by", path) => trust = Trust::Keys(folder.join(path)),
                ("trusted", "yes") => trust = Trust::Unsigned,
                ("arch", _) => {}
                _ => return Err(wrong()),
            }
        }
        let words: Vec<_> = rest.split_whitespace().map(str::to_owned).collect();
        match words.as_slice() {
            [url, suite, components @ ..] if suite.ends_with('/') == components.is_empty() => {
                let mirrors = vec![parse_url(url, "an entry of `repositories`")?];
                Ok(Self { mirrors, suite: suite.clone(), components: components.to_vec(), trust })
            }
            _ => Err(wrong()),
        }
    }

    /// Its components, or for a flat one, the empty name.
    pub fn folders(&self) -> Vec<String> {
        if self.suite.ends_with('/') { vec![String::new()] } else { self.components.clone() }
    }

    pub fn requests(&self, path: &str) -> Vec<Request<'static>> {
        self.mirrors.iter().map(|mirror| below(mirror, path).into()).collect()
    }

    pub(super) fn release(&self, context: &FetchContext<'_>) -> Result<Release> {
        let unknown = || {
            let hosts: Vec<_> = self.mirrors.iter().map(crate::context::host_of).collect();
            let message = format!("there is no suite `{}` at {}", self.suite, hosts.join(" or "));
            let hint = Distribution::of_suite(&self.suite).mirror_hint();
            Fault::Request.error(message, format!("check its name, or {hint}"))
        };
        first_success(&self.mirrors, |mirror| self.release_at(context, mirror))
            .map_err(|error| error.if_missing(unknown))
    }

    fn release_at(&self, context: &FetchContext<'_>, mirror: &Url) -> Result<Release> {
        let is_flat = self.suite.ends_with('/');
        let folder = below(mirror, &if is_flat { self.suite.clone() } else { format!("dists/{}", self.suite) });
        let name = format!("the index of {} at {}", self.suite, crate::context::host_of(mirror));
        let get = |file: &str| match context.page(&name, &below(&folder, file).into()) {
            Err(error) if error.is(Fault::Missing) => Ok(None),
            page => page.map(|(bytes, _)| Some(bytes)),
        };
        let missing = || Fault::Missing.error("", "");
        let text = match (&self.trust, if let Trust::Unsigned = self.trust { None } else { get("InRelease")? }) {
            (Trust::Unsigned, _) => get("Release")?.ok_or_else(missing)?,
            (trust, Some(signed)) => signature::verify(context.store, &name, trust, &signed, None)?,
            (trust, None) => {
                let text = get("Release")?.ok_or_else(missing)?;
                let unsigned = || {
                    Fault::Content.error(
                        format!("{name} is not signed"),
                        "if you trust the way to it, add `[trusted=yes]` to its line",
                    )
                };
                signature::verify(context.store, &name, trust, &text, Some(&get("Release.gpg")?.ok_or_else(unsigned)?))?
            }
        };
        let fields: Paragraph = String::from_utf8_lossy(&text).parse().map_err(|error| unreadable(&name, error))?;
        // The same key signs every suite, so a mirror could pass one off as another.
        let names: Vec<_> = ["Codename", "Suite"].iter().filter_map(|field| fields.get(field)).collect();
        if matches!(self.trust, Trust::Machine)
            && !is_flat
            && !names.is_empty()
            && !names.contains(&self.suite.as_str())
        {
            return Err(Fault::Content.error(format!("{name} is that of {}", names[0]), "check the mirror"));
        }
        let expiry =
            fields.get("Valid-Until").map(|date| chrono::DateTime::parse_from_rfc2822(&date.replace("UTC", "+0000")));
        if let Some(Ok(expiry)) = expiry
            && expiry < chrono::Utc::now()
        {
            context
                .observer
                .warn(format!("{name} expired on {}, so it may lack security updates", expiry.date_naive()));
        }
        Ok(Release { fields, folder, name })
    }
}

fn unreadable(name: &str, error: impl std::fmt::Display) -> Error {
    Fault::Content.error(format!("cannot read {name}: {error}"), "check the mirror")
}

impl Release {
    pub fn components(&self) -> impl Iterator<Item = &str> {
        self.fields.get("Components").unwrap_or("main").split_whitespace()
    }

    /// Calls `take` for each entry of the index at `path`, in the smallest form that the server has.
    pub fn read_index(&self, context: &FetchContext<'_>, path: &str, mut take: impl FnMut(Paragraph)) -> Result<()> {
        let listed = |ending| {
            let path = format!("{path}{ending}");
            let (_, sha256) =
                checksums(self.fields.get("SHA256")?).find(|(name, _)| name.trim_start_matches("./") == path)?;
            Some(File { path, sha256: sha256.to_owned(), ..File::default() })
        };
        let forms: Vec<_> = [".xz", ".gz", ".zst", ".bz2", ""].into_iter().filter_map(listed).collect();
        if forms.is_empty() {
            let hint = format!("its components are {}", self.components().collect::<Vec<_>>().join(", "));
            return Err(Fault::Request.error(format!("{} lists no {path}", self.name), hint));
        }
        let blob = first_success(&forms, |file| {
            // While a mirror is updated, the file under its name may be newer than the Release file.
            let by_hash = format!("{}by-hash/SHA256/{}", path.trim_end_matches(|c| c != '/'), file.sha256);
            context.pinned(file, || Ok([&file.path, &by_hash].map(|path| below(&self.folder, path).into()).into()))
        });
        let blob = blob.map_err(|error| match error {
            Error::Other { fault: Fault::Content, message, .. } => unreadable(&self.name, message),
            other => other,
        })?;
        for fields in
            Deb822::iter_paragraphs_from_reader(BufReader::new(archive::decompressed(context.store.open_blob(&blob)?)?))
        {
            take(fields.map_err(|error| unreadable(path, error))?);
        }
        Ok(())
    }
}
