//! Reads the JUnit XML of a test, as a stream: no size or depth of it can exhaust the stack.

use std::io::{BufRead, BufReader};

use forge_cache::{Entry, Store};
use forge_engine::{Case, Layer, Verdict, ViewPath};
use quick_xml::events::{BytesStart, Event};

use super::{LONGEST_MESSAGE, Name, REPORT};

const LARGEST_REPORT: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Reported {
    /// The name of the element around it.
    pub suite: String,
    pub class: String,
    pub name: String,
    pub status: String,
    timestamp: String,
    pub seconds: f64,
    /// As its children have it.
    pub verdict: Option<Verdict>,
    pub message: String,
    /// The start of its `system-out`.
    pub printed: String,
}

/// The field of a case to which the text of the open element belongs.
#[derive(Clone, Copy)]
enum TextField {
    None,
    Message,
    Printed,
}

impl Reported {
    /// When a global environment skips, GoogleTest runs nothing and says that every case has run. Only the start time
    /// of 0, in whatever time zone, gives it away.
    pub fn never_started(&self) -> bool {
        self.status == "run" && ["1970-01-01", "1969-12-31"].iter().any(|day| self.timestamp.starts_with(day))
    }

    pub fn into_case(self, name: &Name, verdict: Verdict) -> Case {
        Case { seconds: self.seconds, ..name.with(verdict, self.message.trim()) }
    }

    fn note(&mut self, field: TextField, text: &str) {
        let field = match field {
            TextField::Message => &mut self.message,
            TextField::Printed => &mut self.printed,
            TextField::None => return,
        };
        let room = LONGEST_MESSAGE.saturating_sub(field.len());
        field.push_str(&text[..text.floor_char_boundary(room)]);
    }
}

/// `None` if there is no report. The inner error is the end of a sentence about the test.
pub(super) fn read(layer: &Layer, store: &Store) -> forge_cache::Result<Option<Result<Vec<Reported>, String>>> {
    let cases = match layer.get(&ViewPath::new(REPORT)) {
        None => return Ok(None),
        Some(Entry::File { digest, .. }) if digest.size <= LARGEST_REPORT => {
            parse(BufReader::new(store.open_blob(digest)?))
        }
        Some(_) => Err(format!("it is no file of up to {} MiB", LARGEST_REPORT >> 20).into()),
    };
    Ok(Some(cases.map_err(|why| {
        format!("wrote a report that cannot be read ({:.200})", why.to_string().escape_debug().to_string())
    })))
}

type Failure = Box<dyn std::error::Error>;

fn text(raw: &[u8]) -> String {
    let raw = String::from_utf8_lossy(raw);
    // Frameworks write characters that XML forbids, in whatever way. Such a text is better shown as it is than lost.
    quick_xml::escape::unescape(&raw).map_or_else(|_| raw.to_string(), Into::into)
}

fn attribute(element: &BytesStart<'_>, name: &str) -> Result<String, Failure> {
    Ok(element.try_get_attribute(name)?.map(|found| text(&found.value)).unwrap_or_default())
}

fn case_of(element: &BytesStart<'_>, suite: &str) -> Result<Reported, Failure> {
    let mut case = Reported { suite: suite.to_owned(), ..Reported::default() };
    for attribute in element.attributes().with_checks(false) {
        let attribute = attribute?;
        let value = || text(&attribute.value);
        match attribute.key.as_ref() {
            b"name" => case.name = value(),
            b"classname" => case.class = value(),
            b"status" => case.status = value(),
            b"timestamp" => case.timestamp = value(),
            b"time" => case.seconds = value().parse().ok().filter(|time| (0.0..1e9).contains(time)).unwrap_or(0.0),
            b"result" if value() == "skipped" => case.verdict = Some(Verdict::Skipped),
            _ => {}
        }
    }
    Ok(case)
}

pub(super) fn parse(source: impl BufRead) -> Result<Vec<Reported>, Failure> {
    let (mut reader, mut buffer) = (quick_xml::Reader::from_reader(source), Vec::new());
    reader.config_mut().expand_empty_elements = true;
    let (mut cases, mut suite, mut open) = (Vec::new(), String::new(), None::<Reported>);
    let (mut depth, mut is_junit, mut field) = (0usize, false, TextField::None);
    loop {
        buffer.clear();
        match (reader.read_event_into(&mut buffer)?, &mut open) {
            (Event::Start(element), case) => {
                depth += 1;
                let verdict = match element.name().as_ref() {
                    b"testsuites" => {
                        // GoogleTest writes the keys of global properties before the name, even those with a space.
                        (is_junit, suite) = (true, attribute(&element, "name").unwrap_or_default());
                        continue;
                    }
                    b"testsuite" => {
                        (is_junit, suite) = (true, attribute(&element, "name")?);
                        continue;
                    }
                    b"testcase" => {
                        cases.extend(case.replace(case_of(&element, &suite)?));
                        continue;
                    }
                    b"system-out" => {
                        field = TextField::Printed;
                        continue;
                    }
                    b"failure" | b"error" => Verdict::Failed,
                    b"skipped" => Verdict::Skipped,
                    b"flakyFailure" | b"flakyError" => Verdict::Flaky,
                    _ => continue,
                };
                // A failure outside any case is one too.
                let outside = || Reported { suite: suite.clone(), ..Reported::default() };
                let (case, message) = (case.get_or_insert_with(outside), attribute(&element, "message")?);
                case.verdict = case.verdict.filter(|known| *known == Verdict::Failed).or(Some(verdict));
                case.note(TextField::Message, &format!("\n{message}"));
                field = if message.is_empty() { TextField::Message } else { TextField::None };
            }
            (Event::End(element), case) => {
                (depth, field) = (depth.saturating_sub(1), TextField::None);
                cases.extend(case.take_if(|_| element.name().as_ref().starts_with(b"test")));
            }
            (Event::Text(raw), Some(case)) => case.note(field, &String::from_utf8_lossy(&raw)),
            (Event::CData(raw), Some(case)) => case.note(field, &String::from_utf8_lossy(&raw)),
            (Event::GeneralRef(name), Some(case)) => case.note(field, &text(&[b"&", &*name, b";"].concat())),
            (Event::Eof, _) if depth > 0 => return Err("it ends early".into()),
            (Event::Eof, _) if !is_junit => return Err("it holds no `testsuite`".into()),
            (Event::Eof, _) => return Ok(cases),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_that_is_cut_short_anywhere_is_refused() {
        let whole = "<testsuite name='s'><testcase name='a&amp;b'/><testcase name='c'><failure>1 &lt; 2</failure></testcase></testsuite>";
        let cases = parse(whole.as_bytes()).unwrap();
        let found = Vec::from_iter(cases.iter().map(|case| (&*case.name, case.verdict, case.message.trim())));
        assert_eq!(found, [("a&b", None, ""), ("c", Some(Verdict::Failed), "1 < 2")]);
        assert!((0..whole.len()).all(|length| parse(&whole.as_bytes()[..length]).is_err()));
        assert!(parse("<a>".repeat(1_000_000).as_bytes()).is_err());
    }
}
