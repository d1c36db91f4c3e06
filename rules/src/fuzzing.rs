//! The parsers of this crate, as `scripts/fuzz` calls them. Whatever the bytes, none may panic or take long.

use bstr::ByteSlice;

pub use crate::ninja::fuzz as ninja;
pub use crate::testing::gtest::fuzz as gtest;
use crate::{Label, Pattern};

pub fn labels(bytes: &[u8]) {
    let text = bytes.to_str_lossy();
    Pattern::parse(&text, "some/folder").ok();
    text.parse::<crate::TagFilter>().ok();
    text.parse::<crate::Partition>().ok();
    if let Ok(label) = Label::parse(&text, "some/folder") {
        assert_eq!(Label::parse(&label.to_string(), "").ok(), Some(label), "a label must read back as it is shown");
    }
}
