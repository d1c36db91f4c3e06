//! The values of environment variables, which may unset a variable or build on its earlier value.
//!
//! Both are marked with a NUL, which no real value can hold.

use std::collections::BTreeMap;

/// The value of a variable that is to be unset.
pub const UNSET: &str = "\0unset\0";
/// Within a value, it stands for what the same variable held before.
pub const EARLIER: &str = "\0earlier\0";

/// The value that `text` means in a BUILD file, where `$NAME` and `${NAME}` are the earlier value of the variable `name`.
pub fn parse(name: &str, text: &str) -> String {
    let mut value = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        value.push_str(before);
        let is_in_a_name = |character: char| character.is_alphanumeric() || character == '_';
        let plain = after.strip_prefix(name).filter(|following| !following.starts_with(is_in_a_name));
        if let Some(following) = plain.or(after.strip_prefix(&format!("{{{name}}}"))) {
            value.push_str(EARLIER);
            rest = following;
        } else if let Some(following) = after.strip_prefix('$') {
            value.push_str("$$");
            rest = following;
        } else {
            value.push('$');
            rest = after;
        }
    }
    value + rest
}

/// Whether a process can be given `value`, once it is [resolved](resolve).
pub fn is_valid(value: &str) -> bool {
    value == UNSET || !value.replace(EARLIER, "").contains('\0')
}

/// What a variable holds once it is given `value`. `None` means that it is unset.
pub fn resolve(value: &str, earlier: Option<&str>) -> Option<String> {
    if value == UNSET {
        return None;
    }
    match earlier.filter(|earlier| *earlier != UNSET) {
        Some(earlier) => Some(value.replace(EARLIER, earlier)),
        // An empty part of a search path would mean the working folder.
        None => Some(Vec::from_iter(value.split(':').filter(|part| *part != EARLIER)).join(":").replace(EARLIER, "")),
    }
}

/// Adds a change to those in `changes`, which are yet to be applied to a toolchain's variables.
pub fn change(changes: &mut BTreeMap<String, String>, name: &str, value: &str) {
    let combined = match changes.get(name) {
        Some(earlier) => resolve(value, Some(earlier)).unwrap_or_else(|| UNSET.to_owned()),
        None => value.to_owned(),
    };
    changes.insert(name.to_owned(), combined);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_variables_own_name_stands_for_its_earlier_value() {
        let given = |text, earlier| resolve(&parse("A", text), earlier).unwrap();
        assert_eq!(given("x:$A", Some("old")), "x:old");
        assert_eq!(given("${A}b -c $A", Some("old")), "oldb -c old");
        assert_eq!(given("$AB $B $$A $", Some("old")), "$AB $B $$A $");
        assert_eq!(given("x:$A:y", None), "x:y");
        assert_eq!(given("$A -O2", Some(UNSET)), " -O2");
    }
}
