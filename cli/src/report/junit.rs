//! `--junit`: one suite for each test target, with only what the schema of Jenkins's xUnit plugin (junit-10) allows.

use std::io;

use bstr::ByteSlice;
use forge_engine::{Case, Verdict};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::tally::{Tally, TestTarget};
use super::{Checkout, message};

type Xml = Writer<Vec<u8>>;

/// XML has no way to write most control characters.
fn text(checkout: &Checkout, bytes: impl AsRef<[u8]>) -> String {
    let is_forbidden = |c| matches!(c, '\0'..='\x08' | '\x0b' | '\x0c' | '\x0e'..='\x1f' | '\u{fffe}' | '\u{ffff}');
    console::strip_ansi_codes(&checkout.show(bytes.as_ref()).to_str_lossy()).replace(is_forbidden, "\u{fffd}")
}

fn totals<'a>(cases: impl Iterator<Item = &'a Case> + Clone) -> [(&'static str, String); 4] {
    let count = |verdict| cases.clone().filter(|case| case.verdict == verdict).count().to_string();
    let seconds = cases.clone().fold(0.0, |sum, case| sum + case.seconds);
    [
        ("tests", cases.clone().count().to_string()),
        ("failures", count(Verdict::Failed)),
        ("errors", count(Verdict::NotRun)),
        ("time", format!("{seconds:.3}")),
    ]
}

pub(super) fn to_xml(tally: &Tally, checkout: &Checkout) -> io::Result<Vec<u8>> {
    let (mut xml, totals) =
        (Xml::new_with_indent(Vec::new(), b' ', 2), totals(tally.tests.values().flat_map(|it| &it.cases)));
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let all = xml.create_element("testsuites").with_attribute(("name", "forge"));
    let mut tests = tally.tests.iter().filter(|(_, test)| !test.cases.is_empty());
    all.with_attributes(totals.iter().map(|(name, value)| (*name, &**value)))
        .write_inner_content(|xml| tests.try_for_each(|(label, test)| write_suite(xml, label, test, checkout)))?;
    Ok([xml.into_inner(), b"\n".into()].concat())
}

fn write_suite(xml: &mut Xml, label: &str, test: &TestTarget, checkout: &Checkout) -> io::Result<()> {
    let own = [("name", text(checkout, label)), ("skipped", test.count(Verdict::Skipped).to_string())];
    let attributes = Vec::from_iter(own.into_iter().chain(totals(test.cases.iter())));
    let suite =
        xml.create_element("testsuite").with_attributes(attributes.iter().map(|(name, value)| (*name, &**value)));
    let content = |xml: &mut Xml| {
        if !test.origins.is_empty() {
            xml.create_element("properties").write_inner_content(|xml| {
                test.origins.iter().map(message::origin).try_for_each(|origin| {
                    xml.create_element("property")
                        .with_attributes([("name", "cached"), ("value", &origin)])
                        .write_empty()
                        .map(drop)
                })
            })?;
        }
        test.sorted_cases().into_iter().try_for_each(|case| write_case(xml, label, case, checkout))?;
        if !test.output.is_empty() {
            xml.create_element("system-out").write_text_content(BytesText::new(&text(checkout, &test.output)))?;
        }
        Ok(())
    };
    suite.write_inner_content(content).map(drop)
}

fn write_case(xml: &mut Xml, label: &str, case: &Case, checkout: &Checkout) -> io::Result<()> {
    let Case { suite, name, verdict, seconds, message } = case;
    let [class, name] = [if suite.is_empty() { label } else { suite }, name].map(|name| text(checkout, name));
    let attributes = [("classname", &*class), ("name", &name), ("time", &format!("{seconds:.3}"))];
    let element = xml.create_element("testcase").with_attributes(attributes);
    let (tag, kind) = match verdict {
        Verdict::Passed => return element.write_empty().map(drop),
        Verdict::Skipped => ("skipped", None),
        Verdict::Failed => ("failure", None),
        Verdict::Flaky => ("flakyFailure", Some(("type", "flaky"))),
        // Not `skipped`, which CI servers show as fine.
        Verdict::NotRun => ("error", Some(("type", "not run"))),
    };
    let message = text(checkout, message);
    let headline = Vec::from_iter(message.lines().take(2)).join(" ");
    let content = |xml: &mut Xml| {
        let note = xml.create_element(tag).with_attribute(("message", &*headline)).with_attributes(kind);
        note.write_text_content(BytesText::new(&message)).map(drop)
    };
    element.write_inner_content(content).map(drop)
}
