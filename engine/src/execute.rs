//! Runs one action in the sandbox, and stores its result if it has succeeded.

use std::sync::Arc;
use std::time::Instant;

use bstr::BString;
use forge_cache::{Entry, FIXED_TIME, Key, References, Table};
use forge_sandbox::{Ask, Command, Console, Error, Exit, Interference, Question, Run, View, ViewPath};

use crate::failures::{Failures, mark_flaky};
use crate::farm::Errand;
use crate::judge::Total;
use crate::keys::{Chunk, devices_of, is_random_draft, on_device, result_key};
use crate::lookup::regenerated_reads;
use crate::results::{Details, Evidence, Outcome};
use crate::runner::{Attempt, Caller, Failed, Grant, Runner, Success, Usage, usage_key};
use crate::{
    Action, ActionView, Bench, Blame, CachingRunner, Case, Event, Info, JOBS_VARIABLE, Judgement, Origin, Problem,
    Show, Toolchain, Trace, Verdict, chosen, hidden_faults, hints, memory_kills, secrets,
};

pub(crate) const FIXED_ENVIRONMENT: [(&str, &str); 9] = [
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("HOME", "/tmp/home"),
    ("TMPDIR", "/tmp"),
    ("USER", "forge"),
    ("LANG", "C.UTF-8"),
    ("TZ", "UTC"),
    // CMake skips a file whose time has not changed, and here no time ever does.
    ("CMAKE_INSTALL_ALWAYS", "1"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("PYTHONHASHSEED", "0"),
];

/// In bytes. A link that wrote less last time writes to memory.
const LITTLE: u64 = 8 << 20;
/// In seconds. A link that took less last time has no use for a second core.
const BRIEF: f64 = 0.25;

const MEMORY_HINT: &str = "it was killed again when it ran alone: it may need more memory than this machine has";

const FAULT_HINT: &str = "it may have taken that for a missing feature: check the memory and the disks of the machine";

impl CachingRunner<'_> {
    pub(crate) fn execute(
        &self,
        action: &Action,
        view: &Arc<ActionView>,
        recipe: Key,
        grant: &Grant,
        caller: &Caller<'_>,
    ) -> Result<Attempt, Error> {
        let (store, started) = (&self.world.store, Instant::now());
        let (mut total, mut judgement) = match self.conduct(action, view, grant, caller) {
            Err(Error::Returned(why)) => return Ok(Attempt::Returned(why)),
            Err(error @ Error::Unserved { .. }) => return Ok(Attempt::Unserved(error.into())),
            conducted => conducted?,
        };
        let seconds = started.elapsed().as_secs_f64() - total.placement.as_ref().map_or(0.0, |it| it.queued_seconds);
        secrets::hide_in_footprint(&mut total.asked, &action.secrets, view)?;
        secrets::mask_judgement(&mut judgement, &action.secrets, store)?;
        let mut evidence = evidence(action, view, recipe, total.card.as_deref(), &total)?;
        view.check_opened_files()?;
        if let Some(farm) = self.farm.filter(|_| !action.likely_reads.is_empty()) {
            farm.note_reads(evidence.footprint.iter().flat_map(|chunk| &chunk.questions), view);
        }

        let output = std::mem::take(&mut total.output).finish();
        let mut may_store = action.cacheable && !judgement.is_fleeting;
        let warn = |text: String| (caller.events)(Event::Warning(text));
        if judgement.complaint.is_none() && hidden_faults::needs_watching(action) {
            match hidden_faults::find(&total, &output, store)? {
                None => {}
                Some(fault) if !grant.is_alone => {
                    return Ok(Attempt::Crowded(format!("succeeded although {}", fault.what)));
                }
                Some(fault) if fault.is_certain => {
                    let Info { kind, name, .. } = &action.info;
                    let why = format!("has no result to trust: {kind} {name} ran twice, and again {}", fault.what);
                    return Ok(Attempt::Unserved(Problem::new(Blame::Machine, why).hint(FAULT_HINT)));
                }
                Some(fault) => {
                    warn(format!("{} is not cached, since again {}", action.info, fault.what));
                    may_store = false;
                }
            }
        }
        // A tracer has seen that the kernel's victim was none of this action's processes.
        may_store &= !total.memory_ran_out || total.interference == Interference::None;
        for shortfall in &total.lowered_limits {
            warn(format!("{shortfall}, which may change a result, so what runs under it is not cached"));
            may_store = false;
        }
        for path in secrets::paths_with_secrets(&total.layer, &action.secrets, store) {
            if judgement.has_no_readers {
                total.layer.written.remove(&path);
            } else if std::mem::take(&mut may_store) {
                (caller.events)(Event::Note(format!("{} is not cached: it wrote a secret to a file", action.info)));
            }
        }
        if let Some(failures) = Failures::of(action, view, self.results).filter(|_| action.console != Console::Attached)
        {
            match judgement.complaint {
                Some(_) => failures.note_failure(recipe, &evidence, &judgement.cases)?,
                None => failures.note_pass(recipe, &mut judgement.cases)?,
            }
        }

        let Judgement { cases, complaint, filter, mut exhibits, .. } = judgement;
        let Total {
            asked,
            layer,
            longest,
            memory,
            last_exit,
            observer,
            was_killed,
            memory_ran_out,
            card,
            placement,
            lowered_limits,
            ..
        } = total;
        let is_flaky = cases.iter().any(|case| case.verdict == Verdict::Flaky);
        let has_exhibits = action.judge.is_some() && (complaint.is_some() || is_flaky);
        if has_exhibits {
            exhibits.insert(b"test.log", Entry::File { digest: store.add_bytes(&output)?, executable: false });
        }
        let exhibits = has_exhibits.then_some(exhibits);
        let failed = cases.iter().filter(|case| case.verdict == Verdict::Failed);
        let failed = failed.map(|case| (case.suite.clone(), case.name.clone())).collect();
        let mut batch = store.index.batch();
        // A compile that stops at its first error says nothing of how long it takes.
        if complaint.is_none() || action.judge.is_some() {
            let read = asked.iter().filter(|(_, ask)| **ask == Ask::Content).map(|(path, _)| path);
            let large_tools =
                read.filter(|path| action.ignores_times_of_tools && view.is_large_tool(path)).cloned().collect();
            let written = layer.written.blobs().map(|blob| blob.size).sum();
            let usage = Usage { seconds, memory: memory.peak, written, failed, large_tools };
            batch.put(Table::Usage, usage_key(action), &usage);
        }
        let run = (action, &**view, card.as_deref());
        let account = Some(self.results.account_for(run, &evidence.footprint, &mut batch, &mut evidence.references)?);
        let trace = Trace {
            account,
            wrote: Trace::writes_in(&layer),
            card: card.clone(),
            observer,
            placement: placement.clone(),
            ..Trace::of(action)
        };
        let has_been_seen = action.console != Console::Silent && !grant.is_remote;

        let was_killed = was_killed || memory_ran_out;
        if complaint.is_some() && was_killed && !grant.is_alone && action.console != Console::Attached {
            self.results.keep_questions(&evidence, batch)?;
            return Ok(Attempt::Crowded("was killed, maybe for memory".into()));
        } else if complaint.is_some() && was_killed && grant.is_remote {
            // Nobody can tell what else ran on its workers.
            let problem = Problem::new(Blame::Machine, "was killed twice on the farm, maybe for memory");
            return Ok(Attempt::Unserved(problem.hint("`resources = {\"memory\": ...}` tells a farm what it needs")));
        } else if let Some(complaint) = complaint {
            let blame = if action.judge.is_some() { Blame::Test } else { Blame::Action };
            let mut problem = Problem::new(blame, format!("{} {complaint}", action.info));
            let asked = asked.into_keys().filter(|path| path.under_forge().is_some());
            let absent: Vec<_> = asked.filter(|path| matches!(view.look_up(path), Ok(None))).collect();
            problem.hints = hints::for_failure(action, self.world, &absent, &output, last_exit);
            problem.hints = problem.hints.iter().map(|hint| action.secrets.mask_name(hint)).collect();
            problem.hints.extend((grant.is_alone && was_killed).then(|| MEMORY_HINT.into()));
            self.results.keep_questions(&evidence, batch)?;
            let has_usual_limits = lowered_limits.is_empty();
            if self.must_run_again(action) && action.cacheable && has_usual_limits {
                self.results.revoke(&evidence, None, view)?;
            }
            let output = if has_been_seen { BString::default() } else { output.into() };
            let evidence = (action.cacheable && has_usual_limits).then_some(evidence);
            let failed = Failed { problem, seconds, output, cases, absent, evidence, exhibits, filter, memory, trace };
            return Ok(Attempt::Failed(Box::new(failed)));
        }

        let origin = (self.origin)();
        let host = origin.host.clone();
        let details = Details {
            output: (!output.is_empty()).then(|| store.add_bytes(&output)).transpose()?,
            cases,
            seconds: longest.as_secs_f64(),
            needs: Vec::new(),
            account,
            origin: Origin { card, host: placement.map_or(host, |it| it.worker), ..origin },
        };
        let outcome = Arc::new(Outcome { layer, details });
        if may_store {
            if self.policy.rerun.as_ref().is_some_and(|part| action.info.matches(part)) {
                self.results.revoke(&evidence, Some(evidence.key), view)?;
            }
            self.results.store(&evidence, &outcome, batch)?;
        } else {
            self.world.forbid_replay();
            self.results.keep_questions(&evidence, batch)?;
        }
        let shown = if action.show == Show::Never || has_been_seen { BString::default() } else { output.into() };
        let regenerated = regenerated_reads(action, &evidence.footprint);
        Ok(Attempt::Succeeded(Success {
            outcome,
            seconds: Some(seconds),
            shown,
            regenerated,
            exhibits,
            memory,
            trace: trace.into(),
        }))
    }

    /// It ends the build, by an error that nobody need see.
    pub(crate) fn open_shell(
        &self,
        action: &Action,
        view: &Arc<ActionView>,
        grant: &Grant,
        caller: &Caller<'_>,
    ) -> Result<Option<Attempt>, Error> {
        let Some((chosen, shell)) = self.chosen.and_then(|chosen| Some((chosen, chosen.shell.clone()?))) else {
            return Ok(None);
        };
        if chosen.begin() {
            let mut own =
                Action { arguments: shell, judge: None, timeout: None, console: Console::Attached, ..action.clone() };
            // The shell gets the action's own command as its arguments.
            own.arguments.extend(action.arguments.iter().cloned());
            let (total, _) = self.conduct(&own, view, grant, caller)?;
            total.last_exit.into_iter().for_each(|exit| _ = chosen.shell_exit.set(exit));
        }
        while chosen.shell_exit.get().is_none() && !caller.stop.load(std::sync::atomic::Ordering::Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        Err(Error::Stopped)
    }

    /// The cached result stands, whatever the second run gives.
    pub(crate) fn repeat_if_chosen(
        &self,
        action: &Action,
        view: &Arc<ActionView>,
        mut success: Success,
        grant: &Grant,
        caller: &Caller<'_>,
    ) -> Result<Attempt, Error> {
        if let Some(chosen) = self.chosen.filter(|chosen| chosen.wants_to_repeat(action)) {
            chosen.begin();
            let started = Instant::now();
            let (total, Judgement { complaint, .. }) = self.conduct(action, view, grant, caller)?;
            success.seconds = Some(started.elapsed().as_secs_f64());
            let failure =
                complaint.map(|why| Problem::new(Blame::Action, format!("{} {why} when it ran again", action.info)));
            let problem = failure.or_else(|| chosen::compare(action, &success.outcome.layer, &total.layer));
            problem.into_iter().for_each(|problem| (caller.events)(Event::Problem(problem)));
        }
        Ok(Attempt::Succeeded(success))
    }

    fn conduct(
        &self,
        action: &Action,
        view: &Arc<ActionView>,
        grant: &Grant,
        caller: &Caller<'_>,
    ) -> Result<(Total, Judgement), Error> {
        let mut command = command(action, &view.toolchain, grant.cores);
        command.watches_memory = self.policy.watches_memory;
        let errand = self.farm.filter(|_| grant.is_remote);
        let errand = errand.map(|dispatcher| Errand { dispatcher, action, view, caller, record: Default::default() });
        if errand.is_none() {
            view.toolchain.equip(&mut command, action.changes_root, &self.world.store)?;
        }
        grant.lease.iter().for_each(|lease| lease.equip(&mut command));
        let usage = (action.ignores_times_of_tools || action.judge.is_some()).then(|| self.usage(action)).flatten();
        let Usage { failed: failed_before, mut large_tools, written, seconds, .. } = usage.unwrap_or_default();
        if action.ignores_times_of_tools && (1..LITTLE).contains(&written) {
            // `ar` rewrites its output in place, and ext4 then waits for the disk.
            command.writes_little = true;
            command.is_serial |= seconds < BRIEF && grant.cores == 1;
        }
        large_tools.retain(|path| action.ignores_times_of_tools && view.is_large_tool(path));
        command.large_tools = large_tools;
        let (&Caller { stop, events, .. }, kills_before) = (caller, memory_kills::count());
        let sandbox = errand.as_ref().map_or(self.sandbox, |errand| errand);
        let mut bench = Bench { action, failed_before, events, command, view, sandbox, stop, total: Total::default() };
        let mut judgement = match &action.judge {
            Some(judge) => judge.judge(&mut bench)?,
            None => Judgement { complaint: complaint(action, &bench.run(|_| {})?), ..Judgement::default() },
        };
        let mut total = bench.total;
        if let Some(mut record) = errand.map(|errand| errand.record.into_inner()) {
            // A pass that took several kinds of card holds for none of them.
            judgement.is_fleeting |= record.cards.len() != usize::from(action.resources.device.is_some());
            if let Some(message) = record.sickness.filter(|_| !judgement.cases.is_empty()) {
                let name = action.info.name.clone();
                let failed = Case { suite: String::new(), name, verdict: Verdict::Failed, seconds: 0.0, message };
                mark_flaky(&mut judgement.cases, failed);
            }
            (total.card, total.placement) = (record.cards.pop(), Some(record.placement));
        } else {
            total.card = grant.lease.as_ref().map(|lease| lease.identity());
            total.memory_ran_out = memory_kills::count() != kills_before;
        }
        Ok((total, judgement))
    }
}

fn evidence(
    action: &Action,
    view: &ActionView,
    recipe: Key,
    card: Option<&str>,
    total: &Total,
) -> Result<Evidence, Error> {
    let mut references = if action.shareable { References::default() } else { References::local() };
    card.iter().for_each(|card| references.list(devices_of(&recipe), card));
    let recipe = card.map_or(recipe, |card| on_device(&recipe, card));
    let counts =
        |it: &Question| !is_random_draft(&it.path, &action.outputs) || !matches!(view.look_up(&it.path), Ok(None));
    let footprint = Chunk::split(&Vec::from_iter(total.footprint().filter(counts)), view.world.store.function);
    Ok(Evidence { recipe, key: result_key(&recipe, &footprint, view)?, footprint, references })
}

fn complaint(action: &Action, run: &Run) -> Option<String> {
    if run.exit != Exit::SUCCESS {
        return Some(run.exit.to_string());
    }
    let mut required = action.outputs.iter().filter(|_| action.outputs_required);
    required.find(|output| run.layer.get(output).is_none()).map(|output| format!("did not create its output {output}"))
}

fn command(action: &Action, toolchain: &Toolchain, cores: usize) -> Command {
    let fixed = FIXED_ENVIRONMENT.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let computed = [("SOURCE_DATE_EPOCH", FIXED_TIME.to_string()), (JOBS_VARIABLE, cores.to_string())];
    let environment = fixed.chain(computed.map(|(name, value)| (name.to_owned(), value))).chain(
        toolchain.environment.iter().chain(&*action.environment).map(|(name, value)| (name.clone(), value.clone())),
    );
    Command {
        arguments: action.arguments.clone(),
        environment: environment.collect(),
        working_folder: action.working_folder.clone(),
        folders: action
            .outputs
            .iter()
            .filter_map(ViewPath::parent)
            .chain(action.folders.clone())
            .chain([ViewPath::build()])
            .collect(),
        files: action.files.clone(),
        discard: action.discard.clone(),
        exact_sizes: action.exact_sizes,
        network: action.network,
        timeout: action.timeout,
        root: None,
        furnishings: Vec::new(),
        sees_drivers: false,
        console: action.console,
        writes_little: action.writes_little,
        is_serial: action.is_serial && cores == 1,
        large_tools: Vec::new(),
        watches_memory: false,
        watches_faults: hidden_faults::needs_watching(action),
        limits: action.limits.clone(),
        secrets: action.secrets.clone(),
    }
}
