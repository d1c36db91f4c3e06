//! Makes a test that has passed depend on the code that it has run, in place of all the bytes of its program.

use forge_sandbox::{Ask, Error};

use super::Execution;
use crate::view::libraries::is_library_name;
use crate::view::{ActionView, SelectionQuestion};

pub(super) fn narrow(execution: &mut Execution, view: &ActionView) -> Result<(), Error> {
    let (Some(selection), Some(code_run)) = (&view.selection, execution.code_run.take()) else { return Ok(()) };
    let footprint = &mut execution.footprint;
    // If the toolchain was not observed, nothing shows which of its libraries were bound to the program.
    if execution.failure_reason.is_some() || footprint.values().any(|ask| *ask == Ask::Everything) {
        return Ok(());
    }
    let mut questions = vec![SelectionQuestion::CodeRun(code_run.as_str().into())];
    for (path, ask) in footprint.iter_mut().filter(|(_, ask)| **ask == Ask::Content) {
        if selection.modules().contains(path) {
            *ask = Ask::Kind;
            questions.push(SelectionQuestion::Module(path.clone()));
        } else if is_library_name(path.name()) || path.under_forge().is_some() {
            let question = SelectionQuestion::Bindings(path.clone());
            if view.answer_from_the_selection(&question)?.is_some() {
                questions.push(question);
            }
        }
    }
    footprint.extend(questions.iter().map(|question| (question.path(), Ask::Kind)));
    Ok(())
}
