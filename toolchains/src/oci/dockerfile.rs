//! What forge reads of a Dockerfile itself: which files it copies, and where its `RUN` lines are. It runs none of it.

use bstr::{BStr, ByteSlice};
use parse_dockerfile::{AddInstruction, Command, CopyInstruction, Flag, Instruction, Source};
use regex::Regex;

use crate::{Fault, Result};

/// The files of a context that list what to leave out. Only the first that exists counts.
pub const IGNORE_FILES: [&str; 2] = [".containerignore", ".dockerignore"];

/// Says which entries of a context a build needs. In doubt it keeps one, and the builder decides.
pub struct ContextFilter {
    /// A glob for each name of each path that is copied. `None` if everything may be.
    copied: Option<Vec<Vec<Regex>>>,
    /// The lines of the ignore file, each with whether it is an exception.
    ignored: Vec<(Regex, bool)>,
}

/// What a build needs of one entry of its context.
#[derive(PartialEq, Eq)]
pub enum Wish {
    Nothing,
    /// Not the entry itself, but maybe something in it.
    LookInside,
    Entry,
    /// It is a link that the builder follows, to anywhere in the context.
    WholeContext,
}

impl ContextFilter {
    /// Without `dockerfile`, everything is wanted that is not ignored.
    pub fn new(dockerfile: Option<&str>, ignore_file: &str) -> Result<Self> {
        let mut ignored = Vec::new();
        for line in ignore_file.lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let is_exception = line.starts_with('!');
            let names = names_in(line.strip_prefix('!').unwrap_or(line).trim());
            // Builders differ on what `**.log` leaves out.
            let is_ambiguous = names.iter().any(|name| name.contains("**") && *name != "**");
            let wrong =
                || Fault::Request.error(format!("`{line}` in its ignore file is no pattern"), "check its brackets");
            if !names.is_empty() && (is_exception || !is_ambiguous) {
                ignored.push((glob(&names.join("/")).ok_or_else(wrong)?, is_exception));
            }
        }
        let to_globs = |path: &String| names_in(path).into_iter().map(glob).collect::<Option<Vec<_>>>();
        let copied = dockerfile.and_then(copied_paths).and_then(|paths| paths.iter().map(to_globs).collect());
        Ok(Self { copied, ignored })
    }

    /// `path` is from the top of the context.
    pub fn wish_for(&self, path: &BStr, is_link: bool) -> Wish {
        let names = Vec::from_iter(path.split_str("/").map(ByteSlice::to_str_lossy));
        let mut wish = if self.copied.is_none() { Wish::Entry } else { Wish::Nothing };
        for globs in self.copied.iter().flatten() {
            if globs.iter().zip(&names).all(|(glob, name)| glob.is_match(name)) {
                if is_link && names.len() <= globs.len() {
                    return Wish::WholeContext;
                } else if names.len() >= globs.len() {
                    wish = Wish::Entry;
                } else if wish == Wish::Nothing {
                    wish = Wish::LookInside;
                }
            }
        }
        // The last line that matches the path, or a folder above it, decides.
        let path = path.to_path_lossy();
        let decisive = self.ignored.iter().rfind(|(glob, _)| {
            path.ancestors().any(|it| !it.as_os_str().is_empty() && glob.is_match(&it.to_string_lossy()))
        });
        if wish == Wish::Nothing || decisive.is_none_or(|(_, is_exception)| *is_exception) {
            return wish;
        }
        if self.ignored.iter().any(|(_, is_exception)| *is_exception) { Wish::LookInside } else { Wish::Nothing }
    }
}

/// The names in a path from the top of the context, out of which no `..` leads.
fn names_in(path: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names
}

/// A pattern of Go's `filepath.Match`, with `**`. Unlike in a shell's, `!` and braces are plain characters.
fn glob(pattern: &str) -> Option<Regex> {
    let (mut regex, mut is_in_brackets) = (String::new(), false);
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\\' => regex += &regex::escape(&characters.next()?.to_string()),
            '[' | ']' if is_in_brackets == (character == ']') => {
                is_in_brackets = !is_in_brackets;
                regex.push(character);
            }
            '^' | '-' if is_in_brackets => regex.push(character),
            '?' if !is_in_brackets => regex += "[^/]",
            '*' if !is_in_brackets => {
                let crosses_folders = characters.next_if_eq(&'*').is_some();
                if !crosses_folders {
                    regex += "[^/]*";
                } else if characters.next_if_eq(&'/').is_some() {
                    regex += "(.*/)?";
                } else {
                    regex += ".*";
                }
            }
            _ => regex += &regex::escape(&character.to_string()),
        }
    }
    Regex::new(&format!("(?s)^{regex}$")).ok()
}

/// The paths of the context that the Dockerfile names. `None` if only the builder can know them.
fn copied_paths(dockerfile: &str) -> Option<Vec<String>> {
    let mut paths = Vec::new();
    for instruction in &parse_dockerfile::parse(dockerfile).ok()?.instructions {
        add_copied_paths(instruction, &mut paths);
    }
    let needs_the_builder = |path: &String| path.contains(['$', '"', '\'', '\\']) || path.contains("**");
    if paths.iter().any(needs_the_builder) { None } else { Some(paths) }
}

fn add_copied_paths(instruction: &Instruction<'_>, paths: &mut Vec<String>) {
    match instruction {
        Instruction::Add(AddInstruction { options, src, .. })
        | Instruction::Copy(CopyInstruction { options, src, .. }) => {
            for source in src {
                if let Source::Path(path) = source
                    && values_of(options, "from").next().is_none()
                {
                    paths.push(path.value.to_string());
                }
            }
        }
        Instruction::Run(run) => {
            for mount in values_of(&run.options, "mount") {
                let field = |name: &str| mount.split(',').find_map(|field| field.strip_prefix(name));
                if field("type=").is_none_or(|kind| kind == "bind" || kind.contains('$')) && field("from=").is_none() {
                    paths.push(field("source=").or(field("src=")).unwrap_or(".").to_owned());
                }
            }
        }
        Instruction::Onbuild(trigger) => add_copied_paths(&trigger.instruction, paths),
        _ => {}
    }
}

fn values_of<'a>(flags: &'a [Flag<'_>], name: &'a str) -> impl Iterator<Item = &'a str> {
    flags.iter().filter(move |flag| flag.name.value == name).filter_map(|flag| Some(&*flag.value.as_ref()?.value))
}

/// A path that the builder's `log` shows it copying, and that the Dockerfile does not name. It is from an `ONBUILD` line of
/// a base image.
pub(super) fn path_copied_by_a_base(dockerfile: &str, log: &str) -> Option<String> {
    let own = copied_paths(dockerfile).filter(|own| !own.iter().any(|path| names_in(path).is_empty()))?;
    for line in log.lines() {
        // Buildah starts the line of a step with `STEP 2/5: `, and BuildKit with `#6 [2/5] `.
        let of_buildah = line.split_once("STEP ").and_then(|(_, rest)| rest.split_once(": "));
        let of_buildkit = line.strip_prefix('#').and_then(|rest| rest.split_once("] "));
        let Some((_, step)) = of_buildah.or(of_buildkit) else { continue };
        let mut copied = Vec::new();
        for instruction in
            parse_dockerfile::parse(&format!("FROM scratch\n{step}")).iter().flat_map(|step| &step.instructions)
        {
            add_copied_paths(instruction, &mut copied);
        }
        if let Some(path) = copied.into_iter().find(|path| !own.contains(path)) {
            return Some(path);
        }
    }
    None
}

/// The number of the `RUN` line that a builder's `error` quotes.
pub(super) fn line_quoted_in(error: &str, dockerfile: &str) -> Option<usize> {
    let letters_in = |text: &str| String::from_iter(text.chars().filter(|c| c.is_alphanumeric()));
    let dockerfile = dockerfile.trim_start_matches('\u{feff}');
    let error = letters_in(error);
    let mut quoted = Vec::new();
    for instruction in parse_dockerfile::parse(dockerfile).ok()?.instructions {
        let Instruction::Run(run) = instruction else { continue };
        let command = match &run.arguments {
            Command::Shell(script) => {
                String::from_iter(script.value.lines().filter(|line| !line.trim_start().starts_with('#')))
            }
            Command::Exec(words) => String::from_iter(words.value.iter().map(|word| &*word.value)),
            _ => continue,
        };
        let command = letters_in(&command);
        if !command.is_empty() && error.contains(&command) {
            quoted.push((command.len(), run.run.span.start));
        }
    }
    // A short command may be a part of the one that has failed.
    let (_, start) = quoted.into_iter().max_by_key(|&(length, start)| (length, std::cmp::Reverse(start)))?;
    Some(dockerfile.get(..start)?.matches('\n').count() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(lines: &str, ignore_file: &str) -> Vec<&'static str> {
        let filter = ContextFilter::new(Some(&format!("FROM scratch\n{lines}")), ignore_file).unwrap();
        let mut paths = vec!["a.txt", "b.log", "src/c.txt", "src/d.log", "src/keep.log"];
        paths.retain(|path| filter.wish_for(path.as_bytes().as_bstr(), false) == Wish::Entry);
        paths
    }

    #[test]
    fn only_what_is_copied_and_not_ignored_is_wanted() {
        assert_eq!(wanted("COPY ./*.txt /\nCOPY --from=other b.log /", ""), ["a.txt"]);
        assert_eq!(wanted("add [\"/src/\", \"/x\"]", "**/*.log\r\n!src/keep.log"), ["src/c.txt", "src/keep.log"]);
        assert_eq!(wanted("RUN --mount=source=b.log,target=/b true", ""), ["b.log"]);
        assert_eq!(wanted("COPY $FILE /", "/src\n# a.txt"), ["a.txt", "b.log"]);
        assert_eq!(wanted("RUN --mount=type=bind,target=/b true", "**/*.l[n-p]?"), ["a.txt", "src/c.txt"]);
    }
}
