//! The `.git/config` of a view. CI systems keep a token in the real one, so only known settings are copied.

use bstr::ByteSlice;
use forge_sandbox::Error;

use super::repository::Repository;

/// The settings that change what Git says about a checkout, by their sections.
const KEPT: [(&str, &[&str]); 9] = [
    ("core", &["abbrev", "autocrlf", "eol", "filemode", "ignorecase", "repositoryformatversion", "symlinks"]),
    ("extensions", &["objectformat", "partialclone"]),
    ("diff", &["ignoresubmodules"]),
    ("log", &["date"]),
    ("status", &["showuntrackedfiles"]),
    ("user", &["email", "name"]),
    ("branch", &["merge", "remote"]),
    ("remote", &["fetch", "promisor", "url"]),
    ("submodule", &["active", "url"]),
];

impl Repository<'_> {
    pub(super) fn config(&self) -> Result<Vec<u8>, Error> {
        let mut text = String::new();
        if self.disk().resolve(&self.shared.join("config"))?.is_none() {
            return Ok(Vec::new());
        }
        for setting in self.run_git(&["config", "--local", "--list", "-z"], |_| {})?.to_str_lossy().split('\0') {
            let (key, value) = setting.split_once('\n').unwrap_or((setting, "true"));
            let Some((group, name)) = key.rsplit_once('.') else { continue };
            let (section, subsection) = group.split_once('.').unwrap_or((group, ""));
            if !KEPT.iter().any(|(kept, names)| *kept == section && names.contains(&name)) {
                continue;
            }
            if subsection.is_empty() {
                text += &format!("[{section}]\n");
            } else {
                text += &format!("[{section} {}]\n", quoted(&without_login(subsection)));
            }
            let value = without_login(value);
            let is_plain = !value.contains(['"', '\\', '#', ';', ' ', '\n']);
            text += &format!("\t{name} = {}\n", if is_plain { value } else { quoted(&value) });
        }
        Ok(text.into_bytes())
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

/// Takes the user, the password and the query out of a URL. A token is often given as the user.
fn without_login(value: &str) -> String {
    let Some((scheme, rest)) = value.split_once("://") else { return value.to_owned() };
    // A password may hold a slash, so the login is taken to end at the last `@` of all.
    let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    let place = place.split('?').next().unwrap_or_default();
    if scheme == "ssh" && login == "git" { format!("ssh://git@{place}") } else { format!("{scheme}://{place}") }
}

#[cfg(test)]
mod tests {
    use super::without_login;

    #[test]
    fn a_url_loses_all_that_can_be_a_login() {
        assert_eq!(without_login("https://ci:a/b@c@example.com/x.git?token=t"), "https://example.com/x.git");
        assert_eq!(without_login("https://token@example.com/x"), "https://example.com/x");
        assert_eq!(without_login("ssh://git@example.com/x"), "ssh://git@example.com/x");
        assert_eq!(without_login("git@example.com:x"), "git@example.com:x");
    }
}
