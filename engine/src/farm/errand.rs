//! One action's commands on the farm, each tried until it has really run.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use forge_cache::{Commission, FarmError, NewFolder, Progress, Properties, Stage, Store};
use forge_sandbox::{Command, Console, Error, Kind, Run, Sandbox, View, ViewPath};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::order::{ORDER, OUTPUTS, Order, PROGRAM, REPORT, Ran, Report, Setback, TOOLCHAIN, VIEW, decode, encode};
use super::{Dispatcher, RUNNER_ARGUMENT, Scope};
use crate::runner::Caller;
use crate::view::Shipment;
use crate::{Action, ActionView, Event, JOBS_VARIABLE, Sources};

const MOST_TRIES: usize = 4;
/// An action that finds a new gap in each of so many runs gets its whole view.
const MOST_WIDENINGS: usize = 6;
/// The runner keeps the timeout itself. The server's is for staging, and for waiting for a card, too.
const TIME_AROUND_A_COMMAND: Duration = Duration::from_secs(600);
const FARM_HINT: &str = "it is the farm's fault, and nothing is cached: run the same command again, or go without it";

/// Where on a farm an action ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// That of its last command.
    pub worker: String,
    pub queued_seconds: f64,
}

#[derive(Default)]
pub(crate) struct Record {
    pub placement: Placement,
    /// Each different one that a command had.
    pub cards: Vec<String>,
    /// What was wrong with a card on which a command failed, before it was tried again.
    pub sickness: Option<String>,
}

pub(crate) struct Errand<'a> {
    pub dispatcher: &'a Dispatcher<'a>,
    pub action: &'a Action,
    pub view: &'a ActionView,
    pub caller: &'a Caller<'a>,
    pub record: Mutex<Record>,
}

fn named(properties: &Properties) -> String {
    Vec::from_iter(properties.iter().map(|(name, value)| format!("{name}={value}"))).join(", ")
}

fn unserved(why: String, hint: &str) -> Error {
    Error::Unserved { why, hint: hint.into() }
}

impl Sandbox for Errand<'_> {
    fn run(&self, command: &Command, _: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        let (dispatcher, view) = (self.dispatcher, self.view);
        let inputs = self.action.inputs.iter().filter_map(|input| view.resolve(input).ok()?);
        let inputs = inputs.filter(|input| matches!(self.action.sources, Sources::Workspace) && view.is_on_disk(input));
        let inputs = Vec::from_iter(inputs);
        let (mut scope, mut widenings) = (dispatcher.widen(|it| inputs.iter().for_each(|file| it.add_file(file))), 0);
        loop {
            let shipment = view.pack(&ViewPath::forge(), &scope, &dispatcher.packed)?;
            let Ran { run, card } = self.try_until_it_runs(command, &shipment, store, stop)?;
            let gaps = shipment.gaps_met(&run.footprint, view)?;
            if gaps.is_empty() {
                let cards = &mut self.record.lock().cards;
                cards.extend(card.filter(|card| !cards.contains(card)));
                return Ok(run);
            }
            scope = dispatcher.widen(|scope| {
                for (path, kind) in gaps {
                    if kind == Kind::File && !scope.holds(&path) && view.is_on_disk(&path) {
                        scope.add_file(&path);
                    } else {
                        scope.add_exactly(path);
                    }
                }
            });
            widenings += 1;
            if widenings >= MOST_WIDENINGS {
                scope = Arc::new(Scope::everything());
            }
        }
    }
}

impl Errand<'_> {
    /// Any one will do, and the first is tried first.
    fn platforms(&self) -> Vec<Properties> {
        let resources = &self.action.resources;
        let isa = if cfg!(target_arch = "aarch64") { "arm-a64" } else { "x86-64" };
        let mut common = vec![("OSFamily", "linux".to_owned()), ("ISA", isa.to_owned())];
        common.extend(resources.cores.filter(|_| !resources.is_exclusive).map(|cores| ("cpu", cores.to_string())));
        common.extend(resources.memory.map(|bytes| ("memory", bytes.to_string())));
        let own = resources.device.as_ref().map_or(vec![Vec::new()], |device| device.order().platforms);
        own.into_iter().map(|own| self.dispatcher.farm.properties(common.iter().cloned().chain(own))).collect()
    }

    fn commission(&self, command: &Command, shipment: &Shipment, store: &Store) -> Result<Commission<'static>, Error> {
        let (toolchain, resources) = (&self.view.toolchain, &self.action.resources);
        let root = toolchain.root.ok_or_else(|| Error::Returned("uses the `host` toolchain".into()))?;
        let order = Order {
            function: store.function,
            command: Command { console: Console::Silent, ..command.clone() },
            toolchain: (**toolchain).clone(),
            links: shipment.links.clone(),
            device: resources.device.as_ref().map(|device| device.order().description),
            wants_every_core: resources.is_exclusive && !self.action.environment.contains_key(JOBS_VARIABLE),
        };
        let (runner, toolchain) = (self.dispatcher.runner()?, self.dispatcher.toolchain(root)?);
        let mut inputs = NewFolder::default();
        inputs.add_folder(b"runner", runner.clone());
        inputs.add_folder(TOOLCHAIN.as_bytes(), toolchain.clone());
        inputs.add_folder(VIEW.as_bytes(), shipment.folder.clone());
        inputs.add_bytes(ORDER, encode(&order)?, store.function);
        Ok(Commission {
            arguments: &[PROGRAM, RUNNER_ARGUMENT],
            shared: [runner, toolchain].into_iter().chain(shipment.sources.clone()).collect(),
            inputs: inputs.finish(store.function),
            report: REPORT,
            outputs: OUTPUTS,
            timeout: command.timeout.map(|limit| limit.saturating_add(TIME_AROUND_A_COMMAND)),
        })
    }

    fn try_until_it_runs(
        &self,
        command: &Command,
        shipment: &Shipment,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Ran, Error> {
        let (commission, platforms, farm) =
            (self.commission(command, shipment, store)?, self.platforms(), self.dispatcher.farm);
        let (mut tries, mut untried) = (0, platforms.as_slice());
        while let Some(properties) = untried.first() {
            let failure = |why: &str| {
                let why = format!("could not run on {} with {}: {why}", farm.remote.options.address, named(properties));
                unserved(why, FARM_HINT)
            };
            let error = match self.try_once(&commission, properties, store, stop) {
                Ok(Ok(mut ran)) => {
                    ran.run.notes.iter_mut().for_each(|note| *note = farm.remote.printable(note));
                    return Ok(ran);
                }
                Ok(Err(Setback::TooDeep(path))) => return Err(Error::TooDeep(farm.remote.printable(&path))),
                Ok(Err(Setback::CannotSandbox(cause))) => {
                    let cause = farm.remote.printable(&cause);
                    return Err(Error::Returned(format!("met a worker that cannot sandbox ({cause})")));
                }
                Ok(Err(Setback::NoDevice(why, hint))) => {
                    let worker = format!("the worker `{}`", self.record.lock().placement.worker);
                    let [why, hint] =
                        [why, hint].map(|text| farm.remote.printable(&text).replace("this machine", &worker));
                    unserved(
                        why,
                        if hint.is_empty() { "its properties promise a card that it does not have" } else { &hint },
                    )
                }
                Ok(Err(Setback::SickDevice(why))) => {
                    let why = farm.remote.printable(&why);
                    self.record.lock().sickness = Some(format!("it failed, and {why}"));
                    failure(&why)
                }
                Ok(Err(Setback::Fault(why))) | Err(FarmError::Failed(why)) => failure(&farm.remote.printable(&why)),
                Err(FarmError::Hopeless(why)) => return Err(failure(&why)),
                Err(FarmError::Stopped) => return Err(Error::Stopped),
                Err(FarmError::Cache(error)) => return Err(error.into()),
                Err(FarmError::Unmatched) => {
                    untried = &untried[1..];
                    continue;
                }
            };
            tries += 1;
            if tries == MOST_TRIES {
                return Err(error);
            }
        }
        let all = Vec::from_iter(platforms.iter().map(named)).join(", or with ");
        let why = format!("found no worker with {all} in {} s", farm.options.wait.as_secs());
        Err(unserved(why, "`--remote-wait` waits longer, and `[remote_properties]` in the settings renames properties"))
    }

    fn try_once(
        &self,
        commission: &Commission<'_>,
        properties: &Properties,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Result<Ran, Setback>, FarmError> {
        let (Caller { id, events, .. }, farm) = (self.caller, self.dispatcher.farm);
        let (queued_since, info) = (std::cell::Cell::new(Instant::now()), &self.action.info);
        let tell = |progress| match progress {
            Progress::Sent => queued_since.set(Instant::now()),
            Progress::Overdue => events(Event::Note(format!(
                "no worker has taken an action with {} yet; forge gives up once nothing has run for {} s",
                named(properties),
                farm.options.wait.as_secs()
            ))),
            Progress::Stage(Stage::Queued) => events(Event::Queued { id: *id }),
            Progress::Stage(stage) => {
                let worker =
                    if let Stage::Running(name) = stage { farm.remote.printable(&name) } else { String::new() };
                let placement = Placement { worker, queued_seconds: queued_since.get().elapsed().as_secs_f64() };
                events(Event::Placed { id: *id, info: info.clone(), placement });
            }
        };
        events(Event::Queued { id: *id });
        let delivery = farm.execute(store, (commission, properties), stop, &tell)?;
        let unreadable = |error| FarmError::Failed(format!("the runner's report cannot be read: {error}"));
        let Report { host, result } = decode(&delivery.report).map_err(unreadable)?;
        let on_worker = delivery.time_on_worker.or(result.as_ref().ok().map(|ran| ran.run.time)).unwrap_or_default();
        let placement = &mut self.record.lock().placement;
        placement.queued_seconds += queued_since.get().elapsed().saturating_sub(on_worker).as_secs_f64();
        placement.worker = if delivery.worker.is_empty() { farm.remote.printable(&host) } else { delivery.worker };
        let device = self.action.resources.device.as_ref();
        let fits = |ran: &Ran| device.is_none_or(|it| ran.card.as_ref().is_some_and(|card| it.is_served_by(card)));
        Ok(result.and_then(|ran| if fits(&ran) { Ok(ran) } else { Err(Setback::Fault("it had another card".into())) }))
    }
}
