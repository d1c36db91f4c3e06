//! What must not get into a BUILD file: secrets, and paths that would show actions a home folder or a login.

use forge_engine::RealPath;

use crate::secrets::{is_a_secret_name, may_be_a_secret};

/// The files and folders in which tools keep logins.
const LOGINS: [&str; 16] = [
    ".aws",
    ".azure",
    ".condarc",
    ".docker",
    ".git-credentials",
    ".gitconfig",
    ".gnupg",
    ".kube",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh",
    "credentials",
    "credentials.toml",
    "keyrings",
    "pip.conf",
];

/// Folders that many programs and people share, so that nobody knows what is in them.
const SHARED: [&str; 11] =
    ["/etc", "/home", "/media", "/mnt", "/root", "/run", "/srv", "/tmp", "/var", "/var/lib", "/var/tmp"];
const SHARED_IN_A_HOME: [&str; 7] = [".cache", ".cargo", ".config", ".gradle", ".local", ".local/share", ".m2"];

/// Whether a variable or a definition is a secret, or holds one, as `CFLAGS=-DAPI_TOKEN=...` does.
pub fn is_a_secret(name: &str, value: &str) -> bool {
    has_a_secret_setting(&format!("{name}={value}")) || has_a_login_in_a_url(value)
}

/// Whether any `NAME=VALUE` in `text`, such as a flag or a part of a URL's query, looks like a secret.
fn has_a_secret_setting(text: &str) -> bool {
    for (offset, _) in text.match_indices('=') {
        let name = text[..offset].rsplit([' ', '=', '?', '&', ';']).next().unwrap_or_default();
        // A value may have spaces, but a flag's ends where the next flag starts.
        let value = text[offset + 1..].split(" -").next().unwrap_or_default();
        let is_a_path = value.starts_with('/') && std::path::Path::new(value).exists();
        if is_a_secret_name(name) && may_be_a_secret(value) && !is_a_path {
            return true;
        }
    }
    false
}

/// Whether `text` has a URL with a password, or with a token as its user or in its query. The `git@` of SSH is none.
pub fn has_a_login_in_a_url(text: &str) -> bool {
    for (offset, _) in text.match_indices("://") {
        let rest = text[offset + 3..].split([' ', '\n']).next().unwrap_or_default();
        if has_a_secret_setting(rest) {
            return true;
        }
        let authority = rest.split('/').next().unwrap_or_default();
        if let Some((login, _)) = authority.rsplit_once('@')
            && (login.contains(':') || !text[..offset].ends_with("ssh"))
        {
            return true;
        }
    }
    false
}

pub fn home() -> Option<RealPath> {
    Some(std::env::home_dir()?.canonicalize().ok()?.as_path().into())
}

/// Why actions must not see all that is at `path`, as the end of a sentence about it. `path` has no link in it.
pub fn objection_to(path: &RealPath, workspace: &RealPath) -> Option<&'static str> {
    let home = home();
    let is_a_home = path.parent().is_some_and(|parent| parent.as_bytes() == b"/home");
    if is_a_home || home.as_ref().is_some_and(|home| home.under(path).is_some()) {
        return Some("is a home folder, or holds one");
    }
    let is_shared_in_the_home = home.is_some_and(|home| SHARED_IN_A_HOME.iter().any(|name| home.join(name) == *path));
    if is_shared_in_the_home || SHARED.iter().any(|shared| shared.as_bytes() == path.as_bytes()) {
        return Some("holds the files of many programs");
    }
    if workspace.under(path).is_some() {
        return Some("holds the workspace");
    }
    let is_in_a_login = path.as_path().iter().any(|name| LOGINS.iter().any(|login| name == *login));
    let holds_a_login = LOGINS.iter().any(|login| path.join(login).as_path().exists());
    if is_in_a_login || holds_a_login || is_a_clone_with_a_login(path) {
        return Some("may hold a login");
    }
    None
}

/// Tools such as vcpkg and pyenv are installed as clones, and CI servers leave a token in the clones that they make.
fn is_a_clone_with_a_login(folder: &RealPath) -> bool {
    let configuration = fs_err::read_to_string(folder.join(".git/config").as_path()).unwrap_or_default();
    has_a_login_in_a_url(&configuration) || configuration.to_lowercase().contains("extraheader")
}

#[cfg(test)]
mod tests {
    use super::is_a_secret;

    #[test]
    fn a_secret_is_found_by_its_name_in_a_flag_and_in_a_url() {
        assert!(is_a_secret("ACCESSTOKEN", "hunter2"));
        assert!(is_a_secret("CFLAGS", "-O2 -DAPI_TOKEN=hunter2"));
        assert!(is_a_secret("MIRROR", "https://example.com/x?a=1&token=hunter2"));
        assert!(is_a_secret("MIRROR", "https://ci:hunter2@example.com/x"));
        assert!(!is_a_secret("CFLAGS", "-DMAX_KEY=64 -DAUTHOR=someone -O2"));
        assert!(!is_a_secret("TOKENIZERS", "ssh://git@example.com/x?ref=main"));
    }
}
