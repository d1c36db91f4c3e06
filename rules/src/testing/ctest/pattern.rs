//! CMake's regular expressions, as the manual of `string()` specifies them.
//!
//! They have no classes and no counts. A backslash only quotes, and not even that in brackets. `.` takes a line's end
//! too, and `^` and `$` are the ends of the whole text.

use std::fmt::Write;

use regex::bytes::{Regex, RegexBuilder};

pub(super) fn compile(pattern: &str) -> Result<Regex, String> {
    let (mut translated, mut bytes) = (String::new(), pattern.bytes().peekable());
    let literal = |translated: &mut String, byte: u8| _ = write!(translated, "\\x{byte:02x}");
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => bytes.next().into_iter().for_each(|quoted| literal(&mut translated, quoted)),
            b'[' => {
                translated += if bytes.next_if_eq(&b'^').is_some() { "[^" } else { "[" };
                // The first is a member even if it is `]` or `-`.
                bytes.next().into_iter().for_each(|first| literal(&mut translated, first));
                while let Some(member) = bytes.next_if(|member| *member != b']') {
                    match member {
                        b'-' if bytes.peek() != Some(&b']') => translated.push('-'),
                        _ => literal(&mut translated, member),
                    }
                }
                translated.extend(bytes.next().map(char::from));
            }
            b'^' | b'$' | b'.' | b'*' | b'+' | b'?' | b'|' | b'(' | b')' => translated.push(byte.into()),
            _ => literal(&mut translated, byte),
        }
    }
    let compiled = RegexBuilder::new(&translated).unicode(false).dot_matches_new_line(true).build();
    compiled.map_err(|_| format!("`{pattern}` is no regular expression of CMake"))
}

/// One that matches exactly these names.
pub(super) fn of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let quote = |c: char| "\\[]^$.*+?|()".contains(c).then_some('\\').into_iter().chain([c]);
    let names = Vec::from_iter(names.into_iter().map(|name| name.chars().flat_map(quote).collect::<String>()));
    if let [only] = &names[..] { format!("^{only}$") } else { format!("^({})$", names.join("|")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dialect_is_cmakes() {
        let matches = |pattern, text: &str| compile(pattern).unwrap().is_match(text.as_bytes());
        for (pattern, text) in
            [("a.*b", "a\nb"), ("a{2}", "a{2}"), ("\\d", "d"), ("[\\]", "\\"), ("[]a-c-]+$", "]b-"), ("é", "é")]
        {
            assert!(matches(pattern, text), "{pattern}");
        }
        for (pattern, text) in [("^b", "a\nb"), ("a$", "a\n"), ("\\d", "1"), ("a{2}", "aa"), ("[^a]", "a")] {
            assert!(!matches(pattern, text), "{pattern}");
        }
        assert!(matches(&of(["a[1]+", "b"]), "a[1]+") && compile("(a").is_err() && compile("[a").is_err());
    }
}
