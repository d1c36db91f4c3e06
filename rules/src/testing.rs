//! What every kind of test shares: Bazel's test variables, and the verdict on a process as a whole.

use std::sync::Arc;
use std::time::Duration;

use forge_cache::{Key, Store};
use forge_engine::{Action, Case, Exit, Judge, Judgement, Run, Show, Verdict, ViewPath};

pub(crate) const REPORT: &str = "/forge/test/report.xml";
const PREMATURE_EXIT: &str = "/forge/test/running";
const UNDECLARED_OUTPUTS: &str = "/forge/test/outputs";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

pub(crate) fn set_variable(action: &mut Action, name: &str, value: String) {
    Arc::make_mut(&mut action.environment).insert(name.to_owned(), value);
}

/// Makes `action` a test that is judged by its exit status.
pub(crate) fn prepare(action: &mut Action) {
    for (name, value) in [
        ("TEST_SRCDIR", "/forge"),
        ("TEST_WORKSPACE", "src"),
        ("TEST_TARGET", &action.info.target.clone()),
        ("TEST_TMPDIR", "/tmp"),
        ("TEST_UNDECLARED_OUTPUTS_DIR", UNDECLARED_OUTPUTS),
        ("TEST_PREMATURE_EXIT_FILE", PREMATURE_EXIT),
        ("XML_OUTPUT_FILE", REPORT),
    ] {
        set_variable(action, name, value.to_owned());
    }
    action.info.kind = "test".into();
    action.working_folder = ViewPath::sources();
    action.folders.push(ViewPath::new(UNDECLARED_OUTPUTS));
    action.timeout.get_or_insert(DEFAULT_TIMEOUT);
    action.show = Show::Never;
    action.judge = Some(Arc::new(ExitJudge));
}

/// A case that stands for a whole process.
pub(crate) fn whole_run(name: &str, verdict: Verdict, message: &str) -> Case {
    Case { suite: String::new(), name: name.to_owned(), verdict, seconds: 0.0, message: message.to_owned() }
}

/// A framework makes the file when it starts, and removes it when it ends.
pub(crate) fn exited_early(run: &Run) -> Option<String> {
    run.layer.get(&ViewPath::new(PREMATURE_EXIT)).map(|_| "exited before its test framework had finished".to_owned())
}

struct ExitJudge;

impl Judge for ExitJudge {
    fn key(&self) -> Key {
        Key::of(&"exit status 1")
    }

    fn judge(&self, run: &Run, _: &Store) -> forge_cache::Result<Judgement> {
        let complaint = (run.exit != Exit::SUCCESS).then(|| run.exit.to_string()).or_else(|| exited_early(run));
        let verdict = if complaint.is_some() { Verdict::Failed } else { Verdict::Passed };
        Ok(Judgement { cases: vec![whole_run("run", verdict, complaint.as_deref().unwrap_or_default())], complaint })
    }

    fn unrun(&self, why: &str) -> Vec<Case> {
        vec![whole_run("run", Verdict::NotRun, why)]
    }
}
