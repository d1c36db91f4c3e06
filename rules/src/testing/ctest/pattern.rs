//! CMake's regular expressions, as the manual of `string()` specifies them.
//!
//! They have no classes and no counts. A backslash only quotes, and not even that in brackets. `.` takes a line's end
//! too, and `^` and `$` are the ends of the whole text.

use std::fmt::Write;

use regex::bytes::{Regex, RegexBuilder};

/// `None` for one that CMake refuses.
pub(super) fn compile(pattern: &str) -> Option<Regex> {
    let (mut translated, mut bytes) = (String::new(), pattern.bytes().peekable());
    let literal = |translated: &mut String, byte: u8| _ = write!(translated, "\\x{byte:02x}");
    // Where each open group starts in the translation, and where that starts which may be repeated next.
    let (mut groups, mut operand) = (Vec::new(), None);
    while let Some(byte) = bytes.next() {
        let start = translated.len();
        operand = match byte {
            b'*' | b'+' if build(&translated[operand?..])?.is_match(b"") => return None,
            b'?' if operand.is_none() => return None,
            b'*' | b'+' | b'?' | b'|' => None,
            b'(' => {
                groups.push(start);
                None
            }
            b')' => Some(groups.pop()?),
            _ => Some(start),
        };
        match byte {
            b'\\' => literal(&mut translated, bytes.next()?),
            b'[' => {
                translated += if bytes.next_if_eq(&b'^').is_some() { "[^" } else { "[" };
                // The first is a member even if it is `]` or `-`.
                let mut last = bytes.next()?;
                literal(&mut translated, last);
                while let Some(mut member) = bytes.next_if(|member| *member != b']') {
                    // The end of one range may be the start of the next.
                    if let Some(end) = bytes.next_if(|end| member == b'-' && *end != b']') {
                        literal(&mut translated, last);
                        translated.push('-');
                        member = end;
                    }
                    literal(&mut translated, member);
                    last = member;
                }
                translated.push(bytes.next()?.into());
            }
            b'^' | b'$' | b'.' | b'*' | b'+' | b'?' | b'|' | b'(' | b')' => translated.push(byte.into()),
            _ => literal(&mut translated, byte),
        }
    }
    build(&translated)
}

fn build(translated: &str) -> Option<Regex> {
    RegexBuilder::new(translated).unicode(false).dot_matches_new_line(true).build().ok()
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
        let matches = |pattern: &str, text: &str| compile(pattern).unwrap().is_match(text.as_bytes());
        for (pattern, text) in
            [("a.*b", "a\nb"), ("a{2}", "a{2}"), ("\\d", "d"), ("[\\]", "\\"), ("[]a-c-]+$", "]b-"), ("é", "é")]
        {
            assert!(matches(pattern, text), "{pattern}");
        }
        for (pattern, text) in [("^b", "a\nb"), ("a$", "a\n"), ("\\d", "1"), ("a{2}", "aa"), ("[^a]", "a")] {
            assert!(!matches(pattern, text), "{pattern}");
        }
        assert!(matches(&of(["a[1]+", "b"]), "a[1]+"));
        assert!(matches("[a-c-e]", "d") && matches("^(a|bc?)+(x*)?$", "abbc"));
    }

    #[test]
    fn what_cmake_cannot_compile_is_refused() {
        for pattern in ["(a", "a)", "[a", "[b-a]", "a\\", "*a", "a|?", "(?i)a", "a**", "a+?", "(b*)*", "(a|)+", "^*"] {
            assert!(compile(pattern).is_none(), "{pattern}");
        }
    }
}
