//! `ctx.expand`: Make variables and `$(location)`, as in Bazel.
//!
//! In a shell command a path is quoted to suit the place where it stands, so that `$<`, `"$<"` and `'$<'` all work
//! whatever the file is called.

use std::collections::BTreeMap;

use forge_engine::Problem;
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::list::UnpackList;

use super::{Analysing, analysing};
use crate::{Label, suggest};

pub(super) const COMMIT: &str = "GIT_COMMIT";

type Words = BTreeMap<String, Vec<String>>;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    fn _expand(
        text: &str,
        #[starlark(require = named, default = SmallMap::new())] variables: SmallMap<String, UnpackList<String>>,
        #[starlark(require = named, default = SmallMap::new())] locations: SmallMap<String, UnpackList<String>>,
        #[starlark(require = named, default = false)] shell: bool,
        eval: &mut Evaluator,
    ) -> anyhow::Result<String> {
        let mut expander = analysing(eval)?.expander(locations, shell)?;
        expander.variables.extend(variables.into_iter().map(|(name, words)| (name, words.items)));
        Ok(expander.expand(text)?)
    }
}

#[derive(Clone)]
pub(super) struct Expander {
    pub variables: Words,
    pub locations: Words,
    package: String,
    pub shell: bool,
}

impl Analysing<'_> {
    pub(super) fn expander(
        &self,
        locations: SmallMap<String, UnpackList<String>>,
        shell: bool,
    ) -> Result<Expander, Problem> {
        let package = self.target.label.package();
        let by_label =
            |(label, paths): (String, UnpackList<_>)| Ok((Label::parse(&label, package)?.to_string(), paths.items));
        let locations = locations.into_iter().map(by_label).collect::<Result<_, Problem>>()?;
        let variables = self.commit.iter().map(|commit| (COMMIT.to_owned(), vec![commit.clone()])).collect();
        Ok(Expander { variables, locations, package: package.to_owned(), shell })
    }
}

impl Expander {
    pub fn expand(&self, text: &str) -> Result<String, Problem> {
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('$') {
            expanded.push_str(before);
            let first_length = after.chars().next().map_or(0, char::len_utf8);
            let (name, after) =
                after.strip_prefix('(').and_then(|inner| inner.split_once(')')).unwrap_or(after.split_at(first_length));
            let quote = if self.shell { open_quote(&expanded) } else { None };
            match name {
                "$" => expanded.push('$'),
                "JOBS" if self.shell && quote == Some('\'') => expanded.push_str("'\"${FORGE_JOBS}\"'"),
                "JOBS" if self.shell => expanded.push_str("${FORGE_JOBS}"),
                _ => {
                    let words: Vec<_> = self.words(name)?.iter().map(|word| self.quoted(word, quote)).collect();
                    expanded.push_str(&words.join(" "));
                }
            }
            rest = after;
        }
        Ok(expanded + rest)
    }

    fn words(&self, name: &str) -> Result<&[String], Problem> {
        let (words, instead) = match name.split_once(' ') {
            Some((
                function @ ("location" | "locations" | "execpath" | "execpaths" | "rootpath" | "rootpaths"),
                label,
            )) => {
                let label = Label::parse(label.trim(), &self.package)?.to_string();
                let unknown =
                    || Problem::input(format!("`$({name})` names something that the target does not depend on"));
                let words = self
                    .locations
                    .get(&label)
                    .ok_or_else(|| unknown().hint(format!("add {label} to its `srcs`, `tools` or `data`")))?;
                (words, (!function.ends_with('s')).then(|| format!("$({function}s {label})")))
            }
            _ => {
                let unknown = || {
                    let problem = Problem::input(format!("there is no variable `{name}`")).hint(if name == COMMIT {
                        "it needs `stamp = True`"
                    } else {
                        "a `$` for the shell is written `$$`"
                    });
                    suggest::among(problem, name, self.variables.keys().map(String::as_str).filter(|_| name.len() > 2))
                };
                let instead = [("<", "$(SRCS)"), ("@", "$(OUTS)")]
                    .iter()
                    .find(|(single, _)| *single == name)
                    .map(|(_, all)| (*all).to_owned());
                (self.variables.get(name).ok_or_else(unknown)?, instead)
            }
        };
        match instead.filter(|_| words.len() != 1) {
            Some(instead) => {
                Err(Problem::input(format!("`$({name})` stands for one file, and there are {}", words.len()))
                    .hint(format!("use `{instead}`")))
            }
            None => Ok(words),
        }
    }

    fn quoted(&self, word: &str, quote: Option<char>) -> String {
        match quote {
            _ if !self.shell => word.to_owned(),
            Some('\'') => word.replace('\'', "'\\''"),
            Some(_) => word.chars().flat_map(|c| "\"$`\\".contains(c).then_some('\\').into_iter().chain([c])).collect(),
            None => shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into),
        }
    }
}

/// The quote that is open at the end of a piece of shell.
fn open_quote(command: &str) -> Option<char> {
    let (mut open, mut characters, mut previous) = (Vec::new(), command.chars(), ' ');
    while let Some(character) = characters.next() {
        match (open.last().copied(), character) {
            (Some('\''), '\'') | (Some('"'), '"') | (Some('`'), '`') | (Some('('), ')') | (Some('#'), '\n') => {
                _ = open.pop()
            }
            (Some('\'' | '#'), _) => {}
            (_, '\\') => _ = characters.next(),
            (Some('"'), '(') if previous == '$' => open.push('('),
            (_, '`') => open.push('`'),
            (Some('"'), _) => {}
            (_, '\'' | '"' | '(') => open.push(character),
            (_, '#') if previous.is_whitespace() => open.push('#'),
            _ => {}
        }
        previous = character;
    }
    open.pop().filter(|innermost| matches!(innermost, '\'' | '"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_reaches_the_shell_as_one_word_wherever_it_stands() {
        let name = "it's a \"$(file)\" `x` \\ é";
        let expander = Expander {
            variables: [("<".into(), vec![name.into()])].into(),
            locations: Words::new(),
            package: String::new(),
            shell: true,
        };
        for place in ["$<", "\"$<\"", "'$<'", "\"$$(printf %s $<)\"", "\"$$(printf %s \"$<\")\""] {
            let command = expander.expand(&format!("# don't\nprintf '[%s]' {place}")).unwrap();
            let output = std::process::Command::new("bash").args(["-c", &command]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("[{name}]"), "{command}");
        }
    }
}
