//! Compares the command of each compile and link. Ninja itself says what the plain build's are.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use forge_engine::{Blame, Problem};
use serde::Deserialize;

use super::difference::Topic;
use super::files::Comparer;

/// So many names of rules fit on any command line.
const RULES_AT_ONCE: usize = 500;
const RPATH_FLAG: &[u8] = b"-Wl,-rpath,";

/// An entry of what `ninja -t compdb` prints.
#[derive(Deserialize)]
struct Entry {
    output: BString,
    command: BString,
}

pub fn compare(comparer: &mut Comparer<'_>) -> Result<(), Problem> {
    let places = &comparer.plain.places;
    let mut plain = BTreeMap::new();
    for Entry { output, command } in plain_commands(comparer)? {
        plain.insert(places.normalise_plain(&output), words_of(&command, |word| places.normalise_plain(word)));
    }
    let mut forge = BTreeMap::new();
    for (output, command) in comparer.result.project.command_lines()? {
        forge.insert(output, words_of(&command, |word| places.normalise_forge(word)));
    }

    let clock = comparer.clock();
    for output in BTreeSet::from_iter(plain.keys().chain(forge.keys())) {
        comparer.differences.count(Topic::Command);
        let subject = format!("for {output}");
        let (Some(plain), Some(forge)) = (plain.get(output), forge.get(output)) else {
            let presence = |side: &BTreeMap<_, _>| if side.contains_key(output) { "has it" } else { "absent" };
            comparer.differences.add(Topic::Command, &subject, "on one side only", presence(&plain), presence(&forge));
            continue;
        };
        let is_same = |(plain, forge): &(&BString, &BString)| clock.same_but_for_the_time(plain, forge);
        let same_start = plain.iter().zip(forge).take_while(is_same).count();
        let plain = &plain[same_start..];
        let forge = &forge[same_start..];
        let same_end = plain.iter().rev().zip(forge.iter().rev()).take_while(is_same).count();
        let plain = &plain[..plain.len() - same_end];
        let forge = &forge[..forge.len() - same_end];
        if !plain.is_empty() || !forge.is_empty() {
            comparer.differences.add(Topic::Command, &subject, "the words that differ", &shown(plain), &shown(forge));
        }
    }
    Ok(())
}

fn plain_commands(comparer: &Comparer<'_>) -> Result<Vec<Entry>, Problem> {
    let plain = comparer.plain;
    let ninja = || plain.tool("CMAKE_MAKE_PROGRAM", &comparer.result.project.setting);
    let listed = plain.output_of(ninja()?.args(["-t", "rules"]))?;
    let mut rules = Vec::new();
    for rule in listed.lines() {
        // CMake names a rule by what it does, two underscores, and its target.
        let kind = rule.split_str("__").next().unwrap_or(rule);
        if kind.ends_with(b"_COMPILER") || kind.contains_str("_LINK") {
            rules.push(rule.to_os_str_lossy());
        }
    }
    let mut entries = Vec::new();
    for some_rules in rules.chunks(RULES_AT_ONCE) {
        let json = plain.output_of(ninja()?.args(["-t", "compdb", "-x"]).args(some_rules))?;
        let read = serde_json::from_slice::<Vec<Entry>>(&json);
        entries.extend(read.map_err(|error| Problem::new(Blame::Action, format!("`ninja -t compdb`: {error}")))?);
    }
    Ok(entries)
}

fn words_of(command: &[u8], normalise: impl Fn(&[u8]) -> BString) -> Vec<BString> {
    let words = shlex::bytes::split(command).unwrap_or_else(|| command.fields().map(<[u8]>::to_vec).collect());
    words.iter().filter_map(|word| without_build_rpath(normalise(word))).collect()
}

/// Takes out of a flag the RPATH by which a program finds the project's libraries before it is installed. forge makes
/// that relative, and CMake pads it to a length that follows from the folders' paths. `None` if nothing else is left.
fn without_build_rpath(word: BString) -> Option<BString> {
    let Some(rest) = word.strip_prefix(RPATH_FLAG) else { return Some(word) };
    let (list, more_flags) = rest.split_at(rest.find_byte(b',').unwrap_or(rest.len()));
    let is_of_the_build =
        |folder: &[u8]| folder.is_empty() || folder.starts_with(b"/forge/") || folder.starts_with(b"$ORIGIN");
    let others = bstr::join(":", list.split_str(":").filter(|folder| !is_of_the_build(folder)));
    if others.is_empty() && more_flags.is_empty() {
        None
    } else {
        Some([RPATH_FLAG, &others, more_flags].concat().into())
    }
}

fn shown(words: &[BString]) -> String {
    if words.is_empty() { "(none)".to_owned() } else { bstr::join(" ", words).to_str_lossy().into_owned() }
}
