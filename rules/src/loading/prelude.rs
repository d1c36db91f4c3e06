//! The Starlark files that define the built-in rules. Running them all takes longer than a small compile, so each is run
//! only once a file mentions one of its names.

use rustc_hash::FxHashSet;

/// In order: each may use those before it.
pub(super) const FILES: [(&str, &str); 9] = [
    ("core.star", include_str!("../prelude/core.star")),
    ("general.star", include_str!("../prelude/general.star")),
    ("cmake.star", include_str!("../prelude/cmake.star")),
    ("tests.star", include_str!("../prelude/tests.star")),
    ("sources.star", include_str!("../prelude/sources.star")),
    ("toolchains.star", include_str!("../prelude/toolchains.star")),
    ("release.star", include_str!("../prelude/release.star")),
    ("tensile.star", include_str!("../prelude/tensile.star")),
    ("native.star", include_str!("../prelude/native.star")),
];

/// The positions of the files that `text` may use. The first has what forge itself calls, so it is always among them.
pub(super) fn mentioned_in(text: &str) -> Vec<usize> {
    let words = FxHashSet::from_iter(text.split(|character| !is_in_a_name(character)));
    let is_needed = |position: &usize| *position == 0 || names_in(FILES[*position].1).any(|name| words.contains(name));
    (0..FILES.len()).filter(is_needed).collect()
}

fn is_in_a_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The public names that a file of the prelude defines, each by a `def` or an assignment at the start of a line.
fn names_in(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| {
        let definition = line.strip_prefix("def ").unwrap_or(line);
        let (name, rest) = definition.split_at(definition.find(|character| !is_in_a_name(character))?);
        let is_defined = rest.starts_with('(') || rest.starts_with(" =");
        (is_defined && !name.is_empty() && !name.starts_with('_')).then_some(name)
    })
}
