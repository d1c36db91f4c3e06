//! GoogleTest's filters: patterns with `*` and `?`, joined by `:`, and after a `-` those to leave out.

use super::Name;

pub(super) fn admits(filter: &str, name: &str) -> bool {
    let (wanted, unwanted) = filter.split_once('-').unwrap_or((filter, ""));
    let is_in = |patterns: &str| patterns.split(':').any(|pattern| matches(pattern.as_bytes(), name.as_bytes()));
    (wanted.is_empty() || is_in(wanted)) && !is_in(unwanted)
}

/// The filter has no way to quote its own signs, so a name that holds one may bring its like along.
pub(super) fn of<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    Vec::from_iter(names.into_iter().map(|name| name.to_string().replace([':', '-', '*', '\n'], "?"))).join(":")
}

fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let fits = |piece: &[u8], text: &[u8]| {
        piece.len() == text.len() && piece.iter().zip(text).all(|(wanted, found)| *wanted == b'?' || wanted == found)
    };
    let (mut pieces, mut rest) = (pattern.split(|byte| *byte == b'*'), name);
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back());
    let Some(last) = last else { return fits(first, name) };
    let mut skip_past = |piece: &[u8], latest: usize| {
        let starts = (0..=latest).take_while(|start| start + piece.len() <= rest.len());
        let found = starts.into_iter().find(|start| fits(piece, &rest[*start..][..piece.len()]));
        found.map(|start| rest = &rest[start + piece.len()..]).is_some()
    };
    skip_past(first, 0)
        && pieces.all(|piece| skip_past(piece, name.len()))
        && rest.len().checked_sub(last.len()).is_some_and(|start| fits(last, &rest[start..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_means_what_it_does_to_googletest() {
        for filter in ["A.aba", "*", "A.*", "*a", "?.*b*", "X:*.a?a", "-B.*", "A.a*a", "*-*c", "**"] {
            assert!(admits(filter, "A.aba"), "{filter}");
        }
        for filter in ["A", "aba", "A.ab*ba", "*b", "A.*-*b*", "-X:A.*", "A.aba?"] {
            assert!(!admits(filter, "A.aba"), "{filter}");
        }
    }
}
