//! What a binary says became of its cases: its XML report, or after a crash, its console output.

use bstr::ByteSlice;
use forge_cache::{Entry, Store};
use forge_engine::{Case, Layer, Verdict, ViewPath};
use roxmltree::{Document, Node};

use super::listing::Name;
use crate::testing::REPORT;

const LARGEST_REPORT: u64 = 1 << 30;

pub(super) fn read(layer: &Layer, store: &Store) -> forge_cache::Result<Option<Vec<u8>>> {
    match layer.get(&ViewPath::new(REPORT)) {
        Some(Entry::File { digest, .. }) if digest.size <= LARGEST_REPORT => store.read_blob(digest).map(Some),
        _ => Ok(None),
    }
}

pub(super) fn parse(xml: &[u8]) -> Result<Vec<(Name, Case)>, String> {
    let text = xml.to_str_lossy();
    let document = Document::parse(&text).map_err(|error| format!("wrote a report that cannot be read ({error})"))?;
    let case = |node: Node<'_, '_>| {
        // A failure outside any case is reported under an empty name, and in the exit status.
        let case = node.attribute("name").filter(|name| !name.is_empty())?.to_owned();
        let name = Name { suite: node.parent()?.attribute("name")?.to_owned(), case };
        let notes = node.children().filter(|child| child.has_tag_name("failure") || child.has_tag_name("skipped"));
        let message: Vec<_> = notes.filter_map(|note| note.attribute("message")).collect();
        let seconds = node.attribute("time").and_then(|time| time.parse().ok()).unwrap_or(0.0);
        let case = Case { seconds, ..name.with(verdict(node), &message.join("\n")) };
        Some((name, case))
    };
    Ok(document.descendants().filter(|node| node.has_tag_name("testcase")).filter_map(case).collect())
}

fn verdict(case: Node<'_, '_>) -> Verdict {
    let has = |tag| case.children().any(|child| child.has_tag_name(tag));
    // When a global environment skips, GoogleTest runs nothing and calls every case completed. Only the start time
    // of 0, in whatever time zone, gives it away.
    let never_started = case
        .attribute("timestamp")
        .is_some_and(|time| time.starts_with("1970-01-01") || time.starts_with("1969-12-31"));
    if has("failure") || has("error") {
        Verdict::Failed
    } else if case.attribute("status") != Some("run") {
        Verdict::NotRun
    } else if has("skipped") || case.attribute("result") == Some("skipped") || never_started {
        Verdict::Skipped
    } else {
        Verdict::Passed
    }
}

/// The verdict of each case by its full name. One that started and never ended has failed.
pub(super) fn from_console(output: &[u8]) -> rustc_hash::FxHashMap<String, Verdict> {
    let marks = [
        ("[ RUN      ] ", Verdict::Failed),
        ("[       OK ] ", Verdict::Passed),
        ("[  SKIPPED ] ", Verdict::Skipped),
        ("[  FAILED  ] ", Verdict::Failed),
    ];
    let verdict_on = |line: &[u8]| {
        let (rest, verdict) =
            marks.iter().find_map(|(mark, verdict)| Some((line.split_once_str(mark)?.1, *verdict)))?;
        Some((rest.fields_with(|c| c == ' ' || c == ',').next()?.to_str_lossy().into_owned(), verdict))
    };
    output.lines().filter_map(verdict_on).collect()
}
