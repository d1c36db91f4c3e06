//! Collects a command's output in bounded memory.

use std::collections::VecDeque;

use bstr::ByteSlice;

/// How many bytes are kept from each end of the output. People read the first errors and the last lines.
const KEPT: usize = 4 << 20;

/// The start and the end of a command's output. The middle of a very long one is dropped.
#[derive(Default)]
pub struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: usize,
}

impl Output {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(KEPT - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(KEPT);
        self.tail.drain(..excess);
        self.dropped += excess;
    }

    /// Whether `text` occurs in what has been kept.
    pub fn holds(&self, text: &str) -> bool {
        let (older, newer) = self.tail.as_slices();
        [self.head.as_slice(), older, newer].iter().any(|part| part.contains_str(text))
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.dropped == 0
    }

    /// The output, with a line in the place of what was dropped.
    pub fn finish(mut self) -> Vec<u8> {
        if self.dropped > 0 {
            self.head.extend(format!("\n[forge left out {} bytes of output]\n", self.dropped).bytes());
        }
        self.head.extend(self.tail);
        self.head
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_output_keeps_both_ends_and_says_what_is_missing() {
        let mut output = Output::default();
        output.push(b"first");
        for _ in 0..3 {
            output.push(&vec![b'.'; KEPT]);
        }
        output.push(b"last");
        let bytes = output.finish();
        assert!(bytes.starts_with(b"first") && bytes.ends_with(b"last"));
        assert!(bytes.contains_str(format!("left out {} bytes", KEPT + 9)));
    }
}
