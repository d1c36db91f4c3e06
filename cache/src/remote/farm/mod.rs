//! A server of the Remote Execution API that runs commands. Their outputs stay there until something opens them.
//!
//! The server's own cache of results is never used: each command has a salt of its own, and `do_not_cache`.

mod inputs;
mod operation;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bazel_remote_apis::google::protobuf;
use parking_lot::Mutex;
use prost::Message;
use tonic::Code;

use self::inputs::Sent;
pub use self::inputs::{Folder, NewFolder, Source, escape_name, unescape_name};
pub use self::operation::Stage;
use self::operation::{Followed, Follower};
use super::backend::{Backend, Fault, Fetched, Place, Tried};
use super::grpc::Grpc;
use super::{Direction, Remote};
use crate::wire::{from_message, reapi, to_message};
use crate::{Digest, Error, Namespace, Store};

/// Servers commonly allow 100 streams on a connection.
const COMMANDS_ON_A_CONNECTION: usize = 64;
/// Before the user is told that no worker has such properties so far.
const QUIET_WAIT: Duration = Duration::from_secs(10);
const PAUSE_BEFORE_REOPENING: Duration = Duration::from_millis(200);

pub type Properties = BTreeMap<String, String>;

pub struct FarmOptions {
    /// How many commands may be queued or running.
    pub jobs: usize,
    /// For how long a command may be queued while none of this build's runs.
    pub wait: Duration,
    /// This farm's names for forge's properties. The empty name leaves one out.
    pub renamed: BTreeMap<String, String>,
    /// For every command.
    pub added: Properties,
}

pub struct Farm {
    pub remote: Remote,
    pub options: FarmOptions,
    sent: Mutex<Sent>,
    activity: Mutex<Activity>,
    commands: AtomicUsize,
}

#[derive(Default)]
struct Activity {
    running: usize,
    last_start_or_end: Option<Instant>,
    standing: BTreeMap<Properties, Standing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Served,
    Overdue,
    Unmatched,
}

pub struct Commission<'a> {
    pub arguments: &'a [&'a str],
    /// Folders in `inputs` that other commands have too, and that one sends while the others wait.
    pub shared: Vec<Arc<Folder>>,
    pub inputs: Arc<Folder>,
    /// The output that comes back at once, and a folder that stays.
    pub report: &'a str,
    pub outputs: &'a str,
    pub timeout: Option<Duration>,
}

pub struct Delivery {
    pub report: Vec<u8>,
    /// It may be empty.
    pub worker: String,
    pub time_on_worker: Option<Duration>,
}

pub enum Progress {
    /// The farm has all its files.
    Sent,
    Stage(Stage),
    /// No command with these properties has started yet.
    Overdue,
}

pub enum FarmError {
    Stopped,
    /// No worker took it in time.
    Unmatched,
    /// Another try may go well.
    Failed(String),
    Hopeless(String),
    Cache(Error),
}

impl From<Error> for FarmError {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

impl Farm {
    pub fn new(remote: Remote, options: FarmOptions) -> Self {
        let (sent, activity, commands) = Default::default();
        Self { remote, options, sent, activity, commands }
    }

    /// As this farm names them.
    pub fn properties(&self, own: impl IntoIterator<Item = (&'static str, String)>) -> Properties {
        let renamed =
            |(name, value): (&str, _)| (self.options.renamed.get(name).map_or(name, |it| it).to_owned(), value);
        let mut all = Properties::from_iter(own.into_iter().map(renamed).filter(|(name, _)| !name.is_empty()));
        all.extend(self.options.added.clone());
        all
    }

    /// One try. A broken stream or a server's restart is no end of it.
    pub fn execute(
        &self,
        store: &Store,
        (commission, properties): (&Commission<'_>, &Properties),
        stop: &AtomicBool,
        tell: &dyn Fn(Progress),
    ) -> Result<Delivery, FarmError> {
        if self.activity.lock().standing.get(properties) == Some(&Standing::Unmatched) {
            return Err(FarmError::Unmatched);
        }
        let doubts = self.sent.lock().doubts;
        commission.shared.iter().chain([&commission.inputs]).try_for_each(|folder| self.send(store, folder))?;
        let action = self.describe(store, commission, properties)?;
        tell(Progress::Sent);
        let state = RefCell::new((None, Stage::Queued, Instant::now()));
        let watch = Watch { farm: self, properties, timeout: commission.timeout, stop, tell, state };
        let lane = self.commands.fetch_add(1, Relaxed) % self.options.jobs.div_ceil(COMMANDS_ON_A_CONNECTION);
        let follow = |server: &dyn Backend, place: Place<'_>| executor(server)?.follow(place, lane, &action, &watch);
        let result = loop {
            match if stop.load(Relaxed) && watch.name().is_none() {
                Followed::Abandoned
            } else {
                self.ask(store, follow)?
            } {
                Followed::Ended(result) => break result,
                Followed::Interrupted => std::thread::sleep(PAUSE_BEFORE_REOPENING),
                Followed::Abandoned => return Err(watch.why_it_was_abandoned()),
                Followed::Failed(Code::Unimplemented, why) => {
                    return Err(FarmError::Hopeless(self.remote.printable(&why)));
                }
                Followed::Failed(_, why) => {
                    // The specification has a status for a missing input, which not every server uses.
                    self.sent.lock().doubt(doubts);
                    return Err(FarmError::Failed(self.remote.printable(&why)));
                }
            }
        };
        self.activity.lock().standing.insert(properties.clone(), Standing::Served);
        drop(watch);
        self.collect(store, commission, *result)
    }

    fn describe(
        &self,
        store: &Store,
        commission: &Commission<'_>,
        properties: &Properties,
    ) -> Result<Digest, FarmError> {
        let property =
            |(name, value): (&String, &String)| reapi::platform::Property { name: name.clone(), value: value.clone() };
        let platform = Some(reapi::Platform { properties: properties.iter().map(property).collect() });
        let mut output_paths = vec![commission.report.to_owned(), commission.outputs.to_owned()];
        output_paths.sort();
        let arguments = commission.arguments.iter().map(|word| (*word).to_owned()).collect();
        #[allow(deprecated, reason = "servers before version 2.2 of the API look for the platform here")]
        let command = reapi::Command { arguments, output_paths, platform: platform.clone(), ..Default::default() };
        let command = command.encode_to_vec();
        let action = reapi::Action {
            command_digest: Some(to_message(&store.function.digest(&command))),
            input_root_digest: Some(to_message(&commission.inputs.digest)),
            timeout: commission.timeout.map(|it| protobuf::Duration { seconds: it.as_secs().cast_signed(), nanos: 0 }),
            do_not_cache: true,
            salt: uuid::Uuid::new_v4().into(),
            platform,
        };
        let both = [command, action.encode_to_vec()].map(|bytes| (store.function.digest(&bytes), bytes));
        self.ask(store, |server, place| server.write_batch(place, &both)).map(|()| both[1].0)
    }

    fn collect(
        &self,
        store: &Store,
        commission: &Commission<'_>,
        result: reapi::ActionResult,
    ) -> Result<Delivery, FarmError> {
        let read = |blob: Digest| match self.ask(store, |server, place| executor(server)?.read_whole(place, &blob))? {
            Fetched::Found(bytes) => Ok(bytes),
            _ => Err(FarmError::Failed("it has lost the result".into())),
        };
        let said = result.execution_metadata.unwrap_or_default();
        let report = result.output_files.iter().find(|file| file.path == commission.report);
        let Some(report) = report.and_then(|file| from_message(file.digest.as_ref())).filter(|_| result.exit_code == 0)
        else {
            let errors = from_message(result.stderr_digest.as_ref()).and_then(|blob| read(blob).ok());
            let errors = String::from_utf8_lossy(&errors.unwrap_or(result.stderr_raw)).trim().to_owned();
            let why = format!("forge's runner exited with status {} {errors}", result.exit_code);
            return Err(FarmError::Failed(self.remote.printable(why.trim())));
        };
        let seconds = |time: protobuf::Timestamp| time.seconds as f64 + f64::from(time.nanos) / 1e9;
        let ends = said.worker_start_timestamp.zip(said.worker_completed_timestamp);
        Ok(Delivery {
            report: read(report)?,
            worker: self.remote.printable(&said.worker),
            time_on_worker: ends
                .and_then(|(start, end)| Duration::try_from_secs_f64(seconds(end) - seconds(start)).ok()),
        })
    }

    /// A namespace is about results, and a farm is trusted with none.
    fn ask<T>(&self, store: &Store, request: impl Fn(&dyn Backend, Place<'_>) -> Tried<T>) -> Result<T, FarmError> {
        let place = Place { function: store.function, namespace: &Namespace::default() };
        let answer = self.remote.ask(Direction::Read, |server| request(server, place)).map_err(Error::from)?;
        answer.ok_or_else(|| FarmError::Hopeless(self.remote.last_failure.lock().clone()))
    }
}

fn executor(server: &dyn Backend) -> Tried<&Grpc> {
    server.grpc().ok_or_else(|| Fault::Refused("a bucket runs no commands".into()))
}

/// One command, from its sending to its end.
struct Watch<'a> {
    farm: &'a Farm,
    properties: &'a Properties,
    timeout: Option<Duration>,
    stop: &'a AtomicBool,
    tell: &'a dyn Fn(Progress),
    /// The name of its operation, its stage, and since when.
    state: RefCell<(Option<String>, Stage, Instant)>,
}

impl Watch<'_> {
    fn enter(&self, new: Stage) {
        let ((_, stage, since), mut activity) = (&mut *self.state.borrow_mut(), self.farm.activity.lock());
        if (*stage == Stage::Queued) != (new == Stage::Queued) {
            activity.running = if new == Stage::Queued { activity.running - 1 } else { activity.running + 1 };
            activity.last_start_or_end = Some(Instant::now());
            activity.standing.insert(self.properties.clone(), Standing::Served);
        }
        (*stage, *since) = (new, Instant::now());
    }

    fn why_it_was_abandoned(&self) -> FarmError {
        if self.stop.load(Relaxed) {
            FarmError::Stopped
        } else if self.state.borrow().1 == Stage::Queued {
            self.farm.activity.lock().standing.insert(self.properties.clone(), Standing::Unmatched);
            FarmError::Unmatched
        } else {
            FarmError::Failed("a worker kept it long past its timeout".into())
        }
    }
}

impl Follower for Watch<'_> {
    fn name(&self) -> Option<String> {
        self.state.borrow().0.clone()
    }

    fn hear(&self, name: String, stage: Option<Stage>) {
        self.state.borrow_mut().0 = Some(name);
        if let Some(stage) = stage.filter(|stage| *stage != self.state.borrow().1) {
            self.enter(stage.clone());
            (self.tell)(Progress::Stage(stage));
        }
    }

    /// A long queue is no fault while this build's other commands run: they may be what it waits for.
    fn goes_on(&self) -> bool {
        let ((_, stage, since), wait) = (&*self.state.borrow(), self.farm.options.wait);
        let is_in_time = match stage {
            Stage::Untold => true,
            Stage::Running(_) => self.timeout.is_none_or(|limit| since.elapsed() < limit.saturating_add(wait)),
            Stage::Queued => {
                let mut activity = self.farm.activity.lock();
                let idle = activity.last_start_or_end.map_or(*since, |last| last.max(*since)).elapsed();
                if since.elapsed() > QUIET_WAIT.min(wait / 2) && !activity.standing.contains_key(self.properties) {
                    activity.standing.insert(self.properties.clone(), Standing::Overdue);
                    (self.tell)(Progress::Overdue);
                }
                activity.running > 0 || idle < wait
            }
        };
        is_in_time && !self.stop.load(Relaxed)
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.enter(Stage::Queued);
    }
}
