//! The words and the layout of errors and of the closing lines.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use bstr::{BString, ByteSlice};
use console::{StyledObject, style};
use forge_engine::{Origin, Placement, Problem, Verdict};
use forge_remote::Traffic;
use indicatif::HumanBytes;

use super::tally::{Reuse, Tally, TestTarget};

/// So many bytes may be nothing but lookups that missed.
const CHATTER: u64 = 100_000;
const SHORT_LOG: usize = 2 << 10;
const LONGEST_LOG: usize = 16 << 10;
const LINES_OF_A_MESSAGE: usize = 6;
const MOST_FAILED_CASES: usize = 20;

pub(super) fn styled<T>(text: T) -> StyledObject<T> {
    style(text).for_stderr()
}

pub(super) fn headline(problem: &Problem) -> String {
    let Some(location) = problem.location.as_ref().filter(|location| !location.file.is_empty()) else {
        return format!("{} {}\n", styled("error:").red().bold(), styled(&problem.message).bold());
    };
    let snippet = Snippet::source(&location.text).line_start(location.line).path(&location.file);
    let snippet = snippet.annotation(AnnotationKind::Primary.span(location.span.clone()));
    let renderer = if console::colors_enabled_stderr() { Renderer::styled() } else { Renderer::plain() };
    renderer.render(&[Level::ERROR.primary_title(&problem.message).element(snippet)]) + "\n"
}

pub(super) fn hints(problem: &Problem) -> String {
    problem.hints.iter().map(|hint| format!("  {} {hint}\n", styled("hint:").cyan())).collect()
}

/// As one would type it. For a shell, that is its script.
pub(super) fn command(arguments: &[BString]) -> String {
    let text = match arguments {
        [shell, .., flag, script] if shell.ends_with(b"sh") && flag == "-c" => script.to_string(),
        _ => {
            let words = arguments.iter().map(|word| shlex::bytes::try_quote(word).unwrap_or(word.as_slice().into()));
            bstr::join(" ", words).to_str_lossy().into_owned()
        }
    };
    format!("  {} {text}\n", styled("command:").dim())
}

/// The whole of a test's log is in a file.
pub(super) fn end_of_log(log: Vec<u8>) -> Vec<u8> {
    let log = if log.len() > SHORT_LOG { without_passes(&log) } else { log };
    let Some(cut) = log.len().checked_sub(LONGEST_LOG) else { return log };
    let start = log[cut..].find_byte(b'\n').map_or(cut, |newline| cut + newline + 1);
    [format!("{}\n", styled("[the start is left out]").dim()).as_bytes(), &log[start..]].concat()
}

/// Among GoogleTest's thousands of passes, nobody finds the failure.
fn without_passes(log: &[u8]) -> Vec<u8> {
    let (mut kept, mut case_start) = (Vec::new(), None);
    for line in log.lines_with_terminator() {
        case_start = if line.starts_with(b"[ RUN      ] ") { Some(kept.len()) } else { case_start };
        if line.starts_with(b"[       OK ] ") || line.starts_with(b"[  SKIPPED ] ") {
            kept.truncate(case_start.take().unwrap_or(kept.len()));
        } else if !["[----------]", "Note: Google Test filter"].iter().any(|noise| line.starts_with_str(noise))
            && (line != b"\n" || case_start.is_some())
        {
            kept.extend_from_slice(line);
        }
        case_start = case_start.filter(|_| !line.starts_with(b"[  FAILED  ] "));
    }
    kept
}

pub(super) fn test_target(label: &str, test: &TestTarget) -> String {
    let word = match test.count(Verdict::Failed) {
        0 if test.unfinished => styled("NOT RUN").yellow(),
        0 if test.count(Verdict::Flaky) > 0 => styled("FLAKY  ").yellow(),
        0 if test.count(Verdict::Passed) == 0 => styled("SKIPPED").yellow(),
        0 => styled("PASSED ").green(),
        _ => styled("FAILED ").red(),
    };
    let verdicts = [
        (Verdict::Passed, "passed"),
        (Verdict::Failed, "failed"),
        (Verdict::Flaky, "flaky"),
        (Verdict::Skipped, "skipped"),
        (Verdict::NotRun, "not run"),
    ];
    let counts =
        verdicts.map(|(verdict, word)| (test.count(verdict), word)).into_iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = counts.map(|(count, word)| format!("{count} {word}")).collect();
    let mut text = format!("{} {label}", word.bold());
    if test.has_known_cases() {
        let is_cached = !test.any_ran && (test.count(Verdict::Passed) > 0 || !test.unfinished);
        write!(text, "  {}{}", counts.join(", "), if is_cached { " (cached)" } else { "" }).ok();
    }
    let here = nix::unistd::gethostname().unwrap_or_default();
    for origin in test.origins.iter().filter(|origin| origin.device.is_some() || here != *origin.host) {
        write!(text, "\n          {}", styled(self::origin(origin)).dim()).ok();
    }
    let mut troubled =
        Vec::from_iter(test.cases.iter().filter(|case| matches!(case.verdict, Verdict::Failed | Verdict::Flaky)));
    troubled.sort_by_key(|case| (case.verdict == Verdict::Flaky, &case.suite, &case.name));
    let printable = |line: &str| format!("{line:.200}").replace(char::is_control, " ");
    for case in troubled.iter().take(MOST_FAILED_CASES) {
        let name = case.shown_name();
        let flaky = if case.verdict == Verdict::Flaky { " (flaky)" } else { "" };
        // GoogleTest starts with the place, and the others with the cause.
        let has_a_place = case
            .message
            .lines()
            .next()
            .is_some_and(|line| line.ends_with(|c: char| c.is_ascii_digit()) && line.contains(':'));
        let lines = case.message.lines().take(if has_a_place { LINES_OF_A_MESSAGE } else { 1 }).map(printable);
        write!(text, "\n          {}{flaky}: {}", printable(&name), Vec::from_iter(lines).join("\n            ")).ok();
    }
    if troubled.len() > MOST_FAILED_CASES {
        write!(text, "\n          and {} more", troubled.len() - MOST_FAILED_CASES).ok();
    }
    text + "\n"
}

pub(super) fn origin(origin: &Origin) -> String {
    let Origin { host, commit, link, device: card } = origin;
    let mut text = format!("ran on {host}");
    text.extend(card.iter().map(|card| format!(" with {card}")));
    text.extend(commit.iter().map(|commit| format!(", at commit {commit:.12}")));
    text.extend(link.iter().map(|link| format!(", in {link}")));
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}

/// `None` if nothing has moved.
pub(super) fn traffic(traffic: &Traffic) -> Option<String> {
    let moved = |verb, entries, bytes| {
        (entries > 0 || bytes > CHATTER).then(|| format!("{verb} {entries} results and {}", HumanBytes(bytes)))
    };
    let parts = [
        moved("downloaded", traffic.entries_downloaded, traffic.bytes_downloaded),
        moved("uploaded", traffic.entries_uploaded, traffic.bytes_uploaded),
        (traffic.entries_not_uploaded > 0).then(|| format!("could not upload {}", traffic.entries_not_uploaded)),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    (!parts.is_empty()).then(|| format!("{} {}\n", styled("Remote cache:").bold(), parts.join(", ")))
}

pub(super) fn farm(tally: &Tally) -> Option<String> {
    let (traffic, placements) = (tally.farm_traffic?, Vec::from_iter(tally.ran.iter().flat_map(|it| &it.placement)));
    let longest = seconds(placements.iter().map(|it| it.queued_seconds).reduce(f64::max)?);
    let [up, down] = [traffic.bytes_uploaded, traffic.bytes_downloaded].map(HumanBytes);
    let words = format!("{} ran there, queued for {longest} at most; {up} sent, {down} fetched", placements.len());
    Some(format!("{} {words}\n", styled("Farm:").bold()))
}

pub fn placed(Placement { worker, queued_seconds }: &Placement) -> String {
    format!("on {}, queued for {}", if worker.is_empty() { "the farm" } else { worker }, seconds(*queued_seconds))
}

/// `problem` is the end of a sentence about the target.
pub(super) fn unrun(label: &str, problem: &Problem, test: Option<&TestTarget>) -> String {
    let count = match test.filter(|test| test.has_known_cases()).map(|test| test.count(Verdict::NotRun)) {
        None => String::new(),
        Some(1) => " (1 case not run)".into(),
        Some(count) => format!(" ({count} cases not run)"),
    };
    let mut problem = Problem { message: format!("{label} {problem}{count}"), ..problem.clone() };
    problem.hints.extend(test.map(|_| "`forge build` compiles it here without running it".to_owned()));
    headline(&problem) + &hints(&problem)
}

/// `None` if no case was reused, since the lines of the targets then say it all.
pub(super) fn reuse(reuse: &Reuse) -> Option<String> {
    let Reuse { executed, reused, seconds_saved } = *reuse;
    let words = format!("{executed} ran, {reused} reused, {} of test time saved", seconds(seconds_saved));
    (reused > 0).then(|| format!("{} {words}\n", styled("Cases:").bold()))
}

const REST_OF_CLOSING_LINE: usize = "Failed in 10 min 10 s: 100 ran (), 100 cached".len();

pub(super) fn closing_line(tally: &Tally, elapsed: Duration) -> String {
    let mut kinds: BTreeMap<&str, usize> = BTreeMap::new();
    tally.ran.iter().for_each(|ran| *kinds.entry(&ran.info.kind).or_default() += 1);
    let kinds: Vec<_> = kinds.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    let kinds = kinds.join(", ");
    // Where a terminal would break the line within a word, the kinds are left to the report.
    let is_too_long = console::Term::stderr()
        .size_checked()
        .is_some_and(|(_, columns)| kinds.len() + REST_OF_CLOSING_LINE > columns.into());
    let ran = match tally.ran.len() {
        0 => "nothing ran".to_owned(),
        count if is_too_long => format!("{count} ran"),
        count => format!("{count} ran ({kinds})"),
    };
    let word = if tally.blames.is_empty() { styled("Done").green() } else { styled("Failed").red() };
    format!("{} in {}: {ran}, {} cached\n", word.bold(), seconds(elapsed.as_secs_f64()), tally.cached())
}

pub(super) fn seconds(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        ..60.0 => format!("{seconds:.1} s"),
        _ => format!("{} min {} s", seconds as u64 / 60, seconds as u64 % 60),
    }
}

pub(super) fn watching(has_passed: bool) -> String {
    let verdict = if has_passed { styled(" OK ").green() } else { styled(" FAILED ").red() };
    let time = chrono::Local::now().format("%H:%M:%S");
    format!("{} at {time}, watching for changes\n", verdict.bold().reverse())
}
