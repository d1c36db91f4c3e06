//! Finds secret values in text and files, and masks them.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use bstr::{BString, ByteSlice, ByteVec};
use serde::{Deserialize, Serialize};

const MASK: &[u8] = b"***";
/// Each line of a secret with several lines counts as a secret too, if it is this long. A lone bracket of some JSON
/// does not.
const SHORTEST_LINE: usize = 8;
/// Tools cut long values short, wrap them and escape parts of them. So any run of this many bytes of a secret counts.
const PIECE_LENGTH: usize = 16;
/// A shorter match in the name of a test is more likely a word such as `gfx942`, which tells two tests apart.
const SHORTEST_IN_A_NAME: usize = 8;

/// A set of values that must be neither shown nor stored.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<BString>", into = "Vec<BString>")]
pub struct Secrets(Option<Arc<Patterns>>);

struct Patterns {
    values: Vec<BString>,
    /// The byte strings that give a value away.
    pieces: Vec<BString>,
    finder: AhoCorasick,
}

impl From<Vec<BString>> for Secrets {
    fn from(values: Vec<BString>) -> Self {
        let mut pieces = Vec::new();
        for value in &values {
            let long_lines = value.lines().map(ByteSlice::trim).filter(|line| line.len() >= SHORTEST_LINE);
            for text in long_lines.chain([value.trim()]) {
                for form in escaped_forms(text) {
                    pieces.extend(form.windows(form.len().clamp(1, PIECE_LENGTH)).map(BString::from));
                }
            }
        }
        if pieces.is_empty() {
            return Self(None);
        }
        pieces.sort_unstable();
        pieces.dedup();
        let finder = AhoCorasick::new(&pieces).expect("an environment is far smaller than the finder's limits");
        Self(Some(Arc::new(Patterns { values, pieces, finder })))
    }
}

/// `text` as it is, and as tools commonly quote it: in a string of C, JSON or Python, for a shell, and each of those in
/// XML.
fn escaped_forms(text: &[u8]) -> Vec<Vec<u8>> {
    let with_backslashes = text.replace("\\", "\\\\");
    let quoted = [
        text.to_vec(),
        with_backslashes.replace("\"", "\\\""),
        with_backslashes.replace("'", "\\'"),
        text.replace("'", "'\\''"),
    ];
    let mut forms = Vec::new();
    for form in quoted {
        let in_element = form.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;");
        let in_attribute = in_element.replace("\"", "&quot;");
        let with_apostrophes = in_attribute.replace("'", "&apos;");
        forms.extend([form, in_element, in_attribute, with_apostrophes]);
    }
    forms
}

impl From<Secrets> for Vec<BString> {
    fn from(secrets: Secrets) -> Self {
        secrets.0.map(|patterns| patterns.values.clone()).unwrap_or_default()
    }
}

impl Secrets {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn occur_in(&self, text: impl AsRef<[u8]>) -> bool {
        self.0.as_ref().is_some_and(|patterns| patterns.finder.is_match(text.as_ref()))
    }

    pub fn occur_in_stream(&self, stream: impl Read) -> io::Result<bool> {
        let Some(patterns) = &self.0 else { return Ok(false) };
        Ok(patterns.finder.stream_find_iter(stream).next().transpose()?.is_some())
    }

    pub fn mask(&self, text: &[u8]) -> Vec<u8> {
        replace_with_masks(text, &self.ranges_in(text))
    }

    pub fn mask_text(&self, text: &str) -> String {
        self.mask(text.as_bytes()).into_string_lossy()
    }

    /// As [`Self::mask_text`], but leaves short matches in place.
    pub fn mask_name(&self, name: &str) -> String {
        let mut ranges = self.ranges_in(name.as_bytes());
        ranges.retain(|range| range.len() >= SHORTEST_IN_A_NAME);
        replace_with_masks(name.as_bytes(), &ranges).into_string_lossy()
    }

    /// Copies a stream as it arrives, and masks the secrets in it.
    pub fn copy_masked(&self, mut from: impl Read, mut to: impl Write) -> io::Result<()> {
        let mut masker = StreamMasker::new(self.clone());
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from.read(&mut buffer)?;
            to.write_all(&masker.take(&buffer[..length]))?;
            to.flush()?;
            if length == 0 {
                return Ok(());
            }
        }
    }

    /// The ranges of the secrets in `text`, in order. Matches that overlap become one range.
    fn ranges_in(&self, text: &[u8]) -> Vec<Range<usize>> {
        let Some(patterns) = &self.0 else { return Vec::new() };
        let mut ranges: Vec<Range<usize>> = Vec::new();
        // The finder gives matches in the order of their ends.
        for found in patterns.finder.find_overlapping_iter(text) {
            let mut range = found.range();
            while let Some(earlier) = ranges.pop_if(|earlier| earlier.end > range.start) {
                range.start = range.start.min(earlier.start);
            }
            ranges.push(range);
        }
        ranges
    }

    /// How much of `text` can be masked without knowing what follows it.
    fn settled_length(&self, text: &[u8]) -> usize {
        let Some(patterns) = &self.0 else { return text.len() };
        let starts_a_piece =
            |tail: &[u8]| patterns.pieces.iter().any(|it| it.len() > tail.len() && it.starts_with(tail));
        let mut tail_starts = text.len().saturating_sub(PIECE_LENGTH)..text.len();
        let open_end = tail_starts.find(|start| starts_a_piece(&text[*start..])).unwrap_or(text.len());
        let match_across = self.ranges_in(text).into_iter().find(|range| range.contains(&open_end));
        match_across.map_or(open_end, |range| range.start)
    }
}

fn replace_with_masks(text: &[u8], ranges: &[Range<usize>]) -> Vec<u8> {
    let mut masked = Vec::with_capacity(text.len());
    let mut position = 0;
    for range in ranges {
        masked.extend_from_slice(&text[position..range.start]);
        masked.extend_from_slice(MASK);
        position = range.end;
    }
    masked.extend_from_slice(&text[position..]);
    masked
}

/// Masks text that arrives in pieces. It holds back an end that may be the start of a secret.
pub(crate) struct StreamMasker {
    secrets: Secrets,
    held: Vec<u8>,
}

impl StreamMasker {
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, held: Vec::new() }
    }

    /// Takes the next piece of the stream, and gives the masked text that may be shown now. An empty piece means the
    /// end.
    pub fn take(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let length = if piece.is_empty() { self.held.len() } else { self.secrets.settled_length(&self.held) };
        let shown = self.secrets.mask(&self.held[..length]);
        self.held.drain(..length);
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(values: &[&str]) -> Secrets {
        Vec::from_iter(values.iter().map(|value| BString::from(*value))).into()
    }

    #[test]
    fn a_secret_is_masked_wherever_the_reads_end() {
        let text = b"a hunter22 hunter2 hunhunter2 tok-0123456789abcdefghij hunt";
        let secrets = secrets(&["hunter22", "hunter2", "tok-0123456789abcdefghij"]);
        for cut in 1..text.len() {
            let mut shown = Vec::new();
            secrets.copy_masked(text[..cut].chain(&text[cut..]), &mut shown).unwrap();
            assert_eq!(shown.as_bstr(), "a *** *** hun*** *** hunt");
        }
    }

    #[test]
    fn a_long_part_of_a_secret_is_masked_too() {
        let secrets = secrets(&["tok-0123456789abcdefghij", "{\n  first line\n}"]);
        assert_eq!(secrets.mask_text("'tok-0123456789abcd...' { first line }"), "'***...' { *** }");
    }

    #[test]
    fn a_secret_is_masked_as_tools_quote_it() {
        let secrets = secrets(&[r#"a"&<\'b"#]);
        for quoted in [r#"a\"&<\\'b"#, r#"a"&<\\\'b"#, r#"a"&<\'\''b"#, r"a\&quot;&amp;&lt;\\&apos;b"] {
            assert_eq!(secrets.mask_text(quoted), "***", "{quoted}");
        }
    }

    #[test]
    fn a_short_value_stays_in_a_name() {
        let secrets = secrets(&["gfx942", "password1"]);
        assert_eq!(secrets.mask_name("conv[gfx942-password1]"), "conv[gfx942-***]");
    }
}
