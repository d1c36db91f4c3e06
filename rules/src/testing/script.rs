//! A program of any kind. Its exit status decides, together with the JUnit XML that it may write.

use forge_cache::Key;
use forge_engine::{Case, Exit, Expanded, GraphContext, NodeId, RunError, Verdict};

use super::{
    CaseSelection, Framework, Name, ProcessSpawner, Round, Shard, Tester, exited_early, junit, set_shard, set_variable,
    shard_name,
};

pub(crate) fn run(mut tester: Tester, context: &mut GraphContext<'_>, node: NodeId, shards: usize) -> Expanded {
    if let Some(filter) = tester.options.filter.clone() {
        set_variable(&mut tester.template, "TESTBRIDGE_TEST_ONLY", filter);
    }
    let total = tester.shard_count(shards);
    tester.may_repeat_cases = total > 1;
    let shard = |index| {
        let mut action = tester.template.clone();
        if total > 1 {
            action.info.name = shard_name(index, total);
            set_shard(&mut action, "TEST", index, total);
        }
        let whole = Name::alone(&action.info.name);
        Shard::new(action, index, Script { whole, is_selectable_by_name: false })
    };
    let shards = (0..total).map(shard).collect();
    tester.run(context, node, shards)
}

pub(super) struct Script {
    /// The case that stands for the process.
    pub whole: Name,
    pub is_selectable_by_name: bool,
}

impl Framework for Script {
    fn key(&self) -> Key {
        Key::of(&("script", &self.whole))
    }

    fn can_select(&self) -> bool {
        false
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, _: &CaseSelection) -> Result<Round, RunError> {
        let run = spawner.run(|_| {})?;
        let failure_reason = (run.exit != Exit::SUCCESS).then(|| run.exit.to_string()).or_else(|| exited_early(&run));
        let failure_reason = match junit::read(&run.layer, spawner.store())? {
            None => failure_reason,
            Some(Err(why)) => Some(format!("{} and {why}", run.exit)),
            Some(Ok(reported)) => {
                let mut round = Round { cases: reported.into_iter().map(case_of).collect(), ..Round::default() };
                round.failure_reason = failure_reason.filter(|_| !round.has(Verdict::Failed));
                return Ok(round);
            }
        };
        let case = match failure_reason {
            Some(failure_reason) => {
                self.whole.with(Verdict::Failed, &format!("{failure_reason}\n{}", output_tail(&run.output)))
            }
            None => self.whole.with(Verdict::Passed, ""),
        };
        Ok(Round { cases: vec![Case { seconds: run.time.as_secs_f64(), ..case }], ..Round::default() })
    }

    fn filter_for(&self, _: &[Name]) -> Option<String> {
        self.is_selectable_by_name.then(|| self.whole.case.clone())
    }
}

fn case_of(reported: junit::Reported) -> Case {
    let suite = if reported.class.is_empty() { &reported.suite } else { &reported.class };
    let name = Name {
        suite: suite.clone(),
        case: Some(&*reported.name).filter(|it| !it.is_empty()).unwrap_or("unnamed").into(),
    };
    let from_status = match &*reported.status {
        "notrun" | "disabled" => Verdict::Skipped,
        "fail" => Verdict::Failed,
        _ if reported.never_started() => Verdict::Skipped,
        _ => Verdict::Passed,
    };
    let verdict = reported.verdict.unwrap_or(from_status);
    reported.into_case(&name, verdict)
}

/// For the message of a case that is a whole process.
pub(super) fn output_tail(output: &[u8]) -> String {
    String::from_utf8_lossy(&output[output.len().saturating_sub(super::LONGEST_MESSAGE / 4)..]).into_owned()
}
