//! Runs one CTest test in a process of its own, and gives it the verdict that CTest would.

use bstr::ByteSlice;
use forge_cache::Key;
use forge_engine::{Case, Exit, Run, RunError, Verdict};
use serde::Serialize;

use super::lister::Lister;
use super::listing::{Properties, Test, Variables};
use super::{apply, pattern};
use crate::testing::script::output_tail;
use crate::testing::{CaseSelection, Framework, Name, ProcessSpawner, Round};

#[derive(Serialize)]
pub(super) struct Single {
    pub name: Name,
    command: Vec<String>,
    properties: Properties,
    /// An action can only add to the environment. A wrapper that unsets would hide a program that cannot start.
    pub unset: Variables,
    /// Why it cannot start.
    pub setup_error: Option<String>,
    pub lister: Option<Lister>,
}

impl Framework for Single {
    fn key(&self) -> Key {
        Key::of(&("ctest", self))
    }

    fn known_cases(&self) -> &[Name] {
        std::slice::from_ref(&self.name)
    }

    fn can_select(&self) -> bool {
        false
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, _: &CaseSelection) -> Result<Round, RunError> {
        Ok(Round { cases: vec![self.run_alone(spawner)?], ..Round::default() })
    }

    fn filter_for(&self, _: &[Name]) -> Option<String> {
        Some(pattern::of([&*self.name.case]))
    }
}

impl Single {
    pub fn new(test: &Test, unset: Variables) -> Self {
        // The limit is in no key, and the order is in the view.
        let properties = Properties { timeout: None, ..test.properties.clone() };
        let (name, command) = (Name::alone(&test.name), test.command.clone());
        Self { name, command, properties, unset, setup_error: None, lister: None }
    }

    pub fn run_alone(&self, spawner: &mut ProcessSpawner<'_>) -> Result<Case, RunError> {
        let words = match &self.lister {
            Some(lister) => lister.command(spawner, &self.name.case)?,
            None => self.command.clone(),
        };
        let mut seconds = 0.0;
        let case = match self.start_failure(spawner)? {
            Some(start_failure) => self.name.with(Verdict::Failed, &start_failure),
            None if words.is_empty() => {
                self.name.with(Verdict::Failed, "has no program: is what makes it among `targets`?")
            }
            None => {
                let run = spawner.run(|command| {
                    apply(&self.unset, command);
                    command.arguments = words.into_iter().map(Into::into).collect();
                })?;
                seconds = run.time.as_secs_f64();
                match self.verdict(&run) {
                    Ok(verdict) => self.name.with(verdict, ""),
                    Err(why) => self.name.with(Verdict::Failed, &format!("{why}\n{}", output_tail(&run.output))),
                }
            }
        };
        Ok(Case { seconds, ..case })
    }

    fn start_failure(&self, spawner: &mut ProcessSpawner<'_>) -> Result<Option<String>, RunError> {
        for file in self.properties.required_files.iter().filter(|_| self.setup_error.is_none()) {
            // In the sandbox, so that the answer is in the footprint.
            let check = ["/bin/sh", "-c", "test -e \"$0\"", file].map(Into::into);
            if spawner.processes().run_process(Box::new(|command| command.arguments = check.into()))?.exit
                != Exit::SUCCESS
            {
                return Ok(Some(format!("requires the file {file}, which is missing")));
            }
        }
        Ok(self.setup_error.clone())
    }

    fn verdict(&self, run: &Run) -> Result<Verdict, String> {
        let (properties, mut output) = (&self.properties, run.output.replace("\r\n", "\n"));
        // CTest reads by lines, and ends each one.
        if output.last().is_some_and(|last| *last != b'\n') {
            output.push(b'\n');
        }
        let first_match = |patterns: &[String]| {
            patterns.iter().find(|text| pattern::compile(text).is_some_and(|it| it.is_match(&output))).cloned()
        };
        // Neither `WILL_FAIL` nor an expression excuses a crash, a timeout or a program that never started.
        let status = match run.exit {
            Exit::Status(127) if output.starts_with(b"cannot run ") => return Err("could not start".into()),
            Exit::Status(status) => status,
            exit => return Err(exit.to_string()),
        };
        if properties.skip_return_code == Some(status) || first_match(&properties.skip_regular_expression).is_some() {
            return Ok(Verdict::Skipped);
        }
        let (wanted, forbidden) = (&properties.pass_regular_expression, &properties.fail_regular_expression);
        let fault = match (first_match(forbidden), first_match(wanted)) {
            (Some(pattern), _) => Some(format!("printed what its FAIL_REGULAR_EXPRESSION `{pattern}` matches")),
            (None, found)
                if !run.is_output_whole && (!forbidden.is_empty() || (!wanted.is_empty() && found.is_none())) =>
            {
                return Err("printed too much for its regular expressions to be checked".into());
            }
            (None, None) if !wanted.is_empty() => {
                Some("printed nothing that its PASS_REGULAR_EXPRESSION matches".into())
            }
            (None, None) if status != 0 => Some(run.exit.to_string()),
            (None, _) => None,
        };
        match (fault, properties.will_fail) {
            (None, true) => Err("passed, although it has WILL_FAIL".into()),
            (Some(fault), false) => Err(fault),
            _ => Ok(Verdict::Passed),
        }
    }
}
