//! Turns Starlark's errors into problems that point into the user's own files.

use forge_engine::{Blame, Location, Problem};
use starlark::ErrorKind;
use starlark::codemap::FileSpan;

/// How the names of the prelude's files start.
pub(crate) const PRELUDE: &str = "<prelude>/";

pub(crate) fn location(span: &FileSpan) -> Location {
    Location::new(span.filename(), span.file.source(), span.span.begin().get() as usize..span.span.end().get() as usize)
}

pub(crate) fn explain(error: &starlark::Error) -> Problem {
    let stack = error.call_stack().frames.iter().rev().filter_map(|frame| frame.location.as_ref());
    let mut users = error.span().into_iter().chain(stack).filter(|span| !span.filename().starts_with(PRELUDE));
    let text = error.without_diagnostic().to_string();
    let mut problem = match error.kind() {
        ErrorKind::Native(cause) | ErrorKind::Other(cause) => {
            cause.downcast_ref().cloned().unwrap_or(Problem::input(text))
        }
        ErrorKind::Fail(_) => match text.trim_start_matches("fail:").trim_start().split_once("\nhint: ") {
            Some((message, hint)) => Problem::input(message).hint(hint),
            None => Problem::input(text.trim_start_matches("fail:").trim_start()),
        },
        ErrorKind::Parser(_) => {
            Problem::input(text).hint("look for a missing comma, quote or bracket, here or just before")
        }
        _ => match text.split_once(", did you mean") {
            Some((message, name)) => Problem::input(message).hint(format!("did you mean{name}")),
            None => Problem::input(text),
        },
    };
    if let Some(innermost) = users.next() {
        problem = problem.at(&location(innermost));
        if let Some(outermost) = users.next_back().filter(|span| span.filename() != innermost.filename()).map(location)
        {
            problem = problem.hint(format!("this was called from {}:{}", outermost.file, outermost.line));
        }
    }
    if problem.hints.is_empty() && problem.blame == Blame::Input {
        problem = problem.hint("docs/reference.md in forge's source describes each rule and function");
    }
    problem
}
