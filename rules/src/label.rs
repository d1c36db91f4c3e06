//! The names of targets and files, and the patterns that select targets.

use std::fmt;

use forge_engine::Problem;

/// `//package:name`. The name of a file may have folders in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label {
    package: String,
    name: String,
}

impl Label {
    /// Reads `//package:name`, `//package`, or, within `package`, `:name` and `name`.
    pub fn parse(text: &str, package: &str) -> Result<Self, Problem> {
        let invalid = |why: &str| {
            Problem::input(format!("`{text}` is not a label: {why}"))
                .hint("labels look like `//package:name` or `:name`")
        };
        let (package, name) = match text.strip_prefix("//") {
            Some(rest) => rest.split_once(':').unwrap_or((rest, rest.rsplit('/').next().unwrap_or(rest))),
            None => (package, text.strip_prefix(':').unwrap_or(text)),
        };
        if text.contains(char::is_control) {
            Err(invalid("it holds a control character"))
        } else if !is_package(package) {
            Err(invalid("its package is not a plain path from the workspace root"))
        } else if name.is_empty() {
            Err(invalid("it names nothing"))
        } else if name.starts_with('/') {
            Err(invalid("it is an absolute path"))
        } else {
            Ok(Self { package: package.to_owned(), name: name.to_owned() })
        }
    }

    pub fn package(&self) -> &str {
        &self.package
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// `package/name`.
    pub fn path(&self) -> String {
        join(&self.package, &self.name)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "//{}:{}", self.package, self.name)
    }
}

pub(crate) fn join(package: &str, rest: &str) -> String {
    if package.is_empty() || rest.is_empty() { format!("{package}{rest}") } else { format!("{package}/{rest}") }
}

fn is_package(path: &str) -> bool {
    path.is_empty() || is_plain_path(path)
}

/// Relative, and with no `.`, `..` or empty part.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..")) && !path.contains('\0')
}

#[derive(Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Whether it takes targets away from those that the patterns before it selected.
    pub(crate) subtracts: bool,
    pub(crate) selects: Selection,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Selection {
    One(Label),
    Package(String),
    Beneath(String),
}

impl Pattern {
    /// A pattern that does not start with `//` is relative to `folder`.
    pub fn parse(text: &str, folder: &str) -> Result<Self, Problem> {
        let (subtracts, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
        let (base, rest) = text.strip_prefix("//").map_or((folder, text), |rest| ("", rest));
        let (path, name) = rest.split_once(':').map_or((rest, None), |(path, name)| (path, Some(name)));
        let package = |path: &str| {
            let package = join(base, path.strip_prefix("./").unwrap_or(path).trim_end_matches('/'));
            Label::parse(&format!("//{package}:all"), "").map(|_| package)
        };
        let beneath = path.strip_suffix("...").filter(|start| start.is_empty() || start.ends_with('/'));
        let selects = match (beneath, name) {
            (Some(start), None | Some("all" | "*")) => Selection::Beneath(package(start)?),
            (_, Some("all" | "*")) => Selection::Package(package(path)?),
            (_, Some(name)) => Selection::One(Label::parse(&format!("//{}:{name}", package(path)?), "")?),
            (_, None) if text.starts_with("//") || path.contains('/') => {
                Selection::One(Label::parse(&format!("//{}", package(path)?), "")?)
            }
            (_, None) => Selection::One(Label::parse(path, folder)?),
        };
        Ok(Self { subtracts, selects })
    }
}

pub(crate) fn covers(selection: &Selection, label: &Label) -> bool {
    match selection {
        Selection::One(one) => one == label,
        Selection::Package(package) => package == label.package(),
        Selection::Beneath(top) => std::path::Path::new(label.package()).starts_with(top),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_have_one_full_form() {
        for (text, full) in [("//a/b", "//a/b:b"), ("//:x", "//:x"), (":x", "//here:x"), ("d/é f.c", "//here:d/é f.c")]
        {
            assert_eq!(Label::parse(text, "here").unwrap().to_string(), full);
        }
        for bad in ["", ":", "//", "//a/../b:c", "//a//b", "/etc/passwd", "a\nb"] {
            assert!(Label::parse(bad, "here").is_err(), "{bad}");
        }
    }

    #[test]
    fn patterns_are_relative_to_the_working_folder() {
        let one = |text| Selection::One(Label::parse(text, "").unwrap());
        for (text, selects) in [
            ("//...", Selection::Beneath(String::new())),
            ("...", Selection::Beneath("here".into())),
            ("./sub/...:all", Selection::Beneath("here/sub".into())),
            (":all", Selection::Package("here".into())),
            ("//a/", one("//a:a")),
            ("sub:x", one("//here/sub:x")),
            ("x", one("//here:x")),
        ] {
            assert_eq!(Pattern::parse(text, "here").unwrap(), Pattern { subtracts: false, selects });
        }
        assert!(Pattern::parse("-//slow/...", "").unwrap().subtracts);
    }
}
