//! Finds the packages that some packages need, by `Pre-Depends` and `Depends` (Debian Policy, chapter 7).
//!
//! Nothing is recommended and nothing conflicts: the packages are only unpacked, and no service of theirs runs.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;

use deb822_fast::Paragraph;
use debversion::Version;

use crate::{Error, Fault, File, Result};

struct Candidate {
    file: File,
    version: Version,
    is_essential: bool,
    /// 0 for `required`, and higher for less important ones.
    priority: usize,
    depends: String,
    provides: Vec<Relation>,
}

#[derive(Clone, PartialEq)]
struct Relation {
    name: String,
    limit: Option<(String, Version)>,
}

#[derive(Default)]
pub(super) struct Catalogue {
    candidates: Vec<Candidate>,
    /// By their own names, and by those that they provide.
    by_name: HashMap<String, Vec<usize>>,
}

impl Relation {
    /// `libc6:any (>= 2.38)`, or as on apt's command line, `cmake=3.31.6-2`.
    fn parse(text: &str) -> Self {
        let (name, rest) = text.split_at(text.find(['(', '<', '=', '>']).unwrap_or(text.len()));
        let rest = rest.trim_matches(['(', ')', ' ', '\n']);
        let (operator, version) = rest.split_at(rest.find(|c| !"<=>".contains(c)).unwrap_or(0));
        let limit = version.trim().parse().ok().map(|version| (operator.to_owned(), version));
        Self { name: name.trim().split(':').next().unwrap_or_default().to_owned(), limit }
    }

    fn allows(&self, version: Option<&Version>) -> bool {
        let Some((operator, limit)) = &self.limit else { return true };
        version.is_some_and(|version| match version.cmp(limit) {
            Ordering::Less => operator.starts_with('<'),
            Ordering::Equal => !matches!(operator.as_str(), "<<" | ">>"),
            Ordering::Greater => operator.starts_with('>'),
        })
    }

    fn is_met_by(&self, candidate: &Candidate) -> bool {
        let mut provided = candidate.provides.iter().filter(|provided| provided.name == self.name);
        (candidate.file.name == self.name && self.allows(Some(&candidate.version)))
            || provided.any(|provided| self.allows(provided.limit.as_ref().map(|(_, version)| version)))
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.limit {
            Some((operator, version)) => write!(f, "{} ({operator} {version})", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// Any one of some relations, and the package that asks for it.
type Need<'a> = (Vec<Relation>, Option<&'a str>);

impl Catalogue {
    pub fn add(&mut self, fields: &Paragraph, repository: usize, architecture: &str) {
        let field = |name| fields.get(name).unwrap_or_default();
        let Some(version) =
            field("Version").parse().ok().filter(|_| ["all", architecture].contains(&field("Architecture")))
        else {
            return;
        };
        let candidate = Candidate {
            file: File {
                name: field("Package").into(),
                version: field("Version").into(),
                repository: Some(repository).filter(|&number| number > 0),
                path: field("Filename").trim_start_matches("./").into(),
                sha256: field("SHA256").into(),
            },
            version,
            is_essential: field("Essential") == "yes" && repository == 0,
            priority: ["required", "important", "standard"]
                .iter()
                .take_while(|known| **known != field("Priority"))
                .count(),
            depends: format!("{},{}", field("Pre-Depends"), field("Depends")),
            provides: items(field("Provides")).map(Relation::parse).collect(),
        };
        for name in candidate.provides.iter().map(|provided| &provided.name).chain([&candidate.file.name]) {
            self.by_name.entry(name.clone()).or_default().push(self.candidates.len());
        }
        self.candidates.push(candidate);
    }

    /// Sorted by name. The essential packages are among them, since no package says that it needs those.
    pub fn closure(&self, packages: &[String], suite: &str) -> Result<Vec<File>> {
        let mut wanted: Vec<_> = packages.iter().map(String::as_str).collect();
        wanted.sort_unstable();
        wanted.extend(self.candidates.iter().filter(|it| it.is_essential).map(|it| it.file.name.as_str()));
        // A version that proves wrong for a later need is ruled out, and the choice starts again.
        let mut learnt = Vec::new();
        loop {
            match self.choose(&wanted, &learnt).map_err(|need| self.unmet(&need, &learnt, suite))? {
                Ok(chosen) => return Ok(chosen),
                Err(limit) => learnt.push(limit),
            }
        }
    }

    /// Gives the files, or a limit that they must also meet, or the need that nothing meets.
    fn choose<'a>(&'a self, wanted: &[&str], learnt: &[Relation]) -> Result<Result<Vec<File>, Relation>, Need<'a>> {
        let mut chosen: BTreeMap<&str, &Candidate> = BTreeMap::new();
        let mut needs: VecDeque<Need<'a>> = wanted.iter().map(|text| (vec![Relation::parse(text)], None)).collect();
        // A need with a choice waits, since a package that is needed anyway may meet it.
        let mut with_a_choice = VecDeque::new();
        while let Some((need, may_wait)) =
            needs.pop_front().map(|need| (need, true)).or_else(|| Some((with_a_choice.pop_front()?, false)))
        {
            let (options, asker) = &need;
            let is_chosen = |candidate: &Candidate| {
                chosen.get(candidate.file.name.as_str()).is_some_and(|it| std::ptr::eq(*it, candidate))
            };
            let best = options.iter().find_map(|option| Some((option, self.best(option, learnt)?)));
            let is_plain = options.len() == 1 && best.is_some_and(|(option, best)| best.file.name == option.name);
            // What the user names is wanted itself, even if another package stands in for it.
            let counts = |option: &Relation, it: &Candidate| {
                is_chosen(it) && (asker.is_some() || !is_plain || it.file.name == option.name)
            };
            if options.iter().any(|option| self.meeting(option).any(|candidate| counts(option, candidate))) {
                continue;
            } else if may_wait && !is_plain {
                with_a_choice.push_back(need);
                continue;
            }
            let Some((option, best)) = best else { return Err(need) };
            if chosen.insert(&best.file.name, best).is_some() {
                let exactly_that =
                    Relation { name: best.file.name.clone(), limit: Some(("=".into(), best.version.clone())) };
                return Ok(Err(if option.name == best.file.name { option.clone() } else { exactly_that }));
            }
            let alternatives =
                |text: &str| (text.split('|').map(Relation::parse).collect(), Some(best.file.name.as_str()));
            needs.extend(items(&best.depends).map(alternatives));
        }
        Ok(Ok(chosen.into_values().map(|candidate| candidate.file.clone()).collect()))
    }

    fn meeting<'a>(&'a self, relation: &Relation) -> impl Iterator<Item = &'a Candidate> {
        let known = self.by_name.get(&relation.name).into_iter().flatten().map(|&index| &self.candidates[index]);
        known.filter(|candidate| relation.is_met_by(candidate))
    }

    /// A vendor's repository wins over the suite whatever the versions: both may have a `hipcc`, numbered differently.
    fn best(&self, relation: &Relation, learnt: &[Relation]) -> Option<&Candidate> {
        let is_allowed =
            |it: &&Candidate| learnt.iter().all(|limit| limit.name != it.file.name || limit.allows(Some(&it.version)));
        self.meeting(relation).filter(is_allowed).min_by_key(|it| {
            let stands_in = (it.file.name != relation.name).then_some((it.priority, &it.file.name));
            (stands_in.is_some(), it.file.repository.unwrap_or(usize::MAX), stands_in, Reverse(&it.version))
        })
    }

    fn unmet(&self, (options, asker): &Need<'_>, learnt: &[Relation], suite: &str) -> Error {
        let (first, shown) = (&options[0], options.iter().map(Relation::to_string).collect::<Vec<_>>().join(" or "));
        let mut message = format!("there is no package {shown} in {suite}");
        message.extend(
            learnt.iter().filter(|limit| limit.name == first.name).map(|limit| format!(" that is also {limit}")),
        );
        message.extend(asker.map(|asker| format!(", and {asker} needs it")));
        let unlimited = Relation { name: first.name.clone(), limit: None };
        let known: Vec<_> = self.meeting(&unlimited).map(|it| format!("{} {}", it.file.name, it.version)).collect();
        let nearest = self.by_name.keys().filter(|name| name.len().abs_diff(first.name.len()) <= 2);
        let nearest = nearest.map(|name| (strsim::osa_distance(name, &first.name), name)).min();
        let hint = match nearest {
            _ if !known.is_empty() => format!("there is {}", known.join(", ")),
            Some((..=2, name)) if asker.is_none() => format!("did you mean `{name}`?"),
            _ => "name the component that has it in `components`, or its repository in `repositories`".into(),
        };
        Fault::Request.error(message, hint)
    }
}

fn items(field: &str) -> impl Iterator<Item = &str> {
    field.split(',').map(str::trim).filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is a repository's number, a name, a version, and further fields split by `;`.
    fn closure(lines: &[&str], wanted: &[&str]) -> String {
        let mut catalogue = Catalogue::default();
        for line in lines {
            let words: Vec<_> = line.splitn(4, ' ').collect();
            let more = words.get(3).unwrap_or(&"").replace("; ", "\n");
            let fields = format!("Package: {}\nVersion: {}\nArchitecture: all\n{more}", words[1], words[2]);
            catalogue.add(&fields.parse().unwrap(), words[0].parse().unwrap(), "amd64");
        }
        match catalogue.closure(&wanted.iter().map(|name| name.to_string()).collect::<Vec<_>>(), "s") {
            Ok(files) => {
                files.iter().map(|file| format!("{}={}", file.name, file.version)).collect::<Vec<_>>().join(" ")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_choice_falls_on_what_is_needed_anyway_then_on_the_first_that_exists() {
        let lines =
            ["0 a 1 Depends: x | y, gone | z:any (>= 2), b", "0 b 1 Pre-Depends: y, a", "0 x 1", "0 y 1", "0 z 1:0"];
        assert_eq!(closure(&lines, &["a"]), "a=1 b=1 y=1 z=1:0");
    }

    #[test]
    fn a_virtual_package_is_met_by_its_most_important_provider_of_the_right_version() {
        let lines = [
            "0 base 1 Essential: yes; Depends: awk, abi (= 2)",
            "0 gawk 1 Provides: awk, abi",
            "0 mawk 1 Provides: awk; Priority: required",
            "0 new 1 Provides: abi (= 2)",
        ];
        assert_eq!(closure(&lines, &[]), "base=1 mawk=1 new=1");
        assert_eq!(closure(&lines, &["gawk"]), "base=1 gawk=1 new=1");
    }

    #[test]
    fn a_vendor_wins_and_a_version_is_taken_back_if_a_later_need_rules_it_out() {
        let lines = ["0 hipcc 5.7", "1 hipcc 1.0", "1 hipcc 1.1", "1 hipcc 1.1~rc", "1 old 1 Depends: hipcc (<< 1.1~)"];
        assert_eq!(closure(&lines, &["hipcc"]), "hipcc=1.1");
        assert_eq!(closure(&lines, &["hipcc=5.7"]), "hipcc=5.7");
        assert_eq!(closure(&lines, &["hipcc", "old"]), "hipcc=1.0 old=1");
        assert_eq!(
            closure(&lines, &["hipcc=1.1", "old"]),
            "there is no package hipcc (= 1.1) in s that is also hipcc (<< 1.1~)"
        );
    }

    #[test]
    fn a_missing_dependency_names_who_needs_it() {
        assert_eq!(
            closure(&["0 a 1 Depends: b (>= 2)", "0 b 1"], &["a"]),
            "there is no package b (>= 2) in s, and a needs it"
        );
    }
}
