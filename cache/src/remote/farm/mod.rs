//! A server of the Remote Execution API that runs commands. Their outputs stay there until something opens them.
//!
//! The server's own cache of results is never used: each command has a salt of its own, and `do_not_cache`.

mod inputs;
mod operation;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bazel_remote_apis::google::protobuf;
use parking_lot::Mutex;
use prost::Message;
use tonic::Code;

use self::inputs::Sent;
pub use self::inputs::{Folder, NewFolder, Source, escape_name, unescape_name};
pub use self::operation::Stage;
use self::operation::{Followed, Follower};
use self::watch::{Activity, Watch};
use super::backend::{Backend, Fault, Fetched, Place, Tried};
use super::grpc::Grpc;
use super::{Direction, Remote};
use crate::wire::{from_message, reapi, to_message};
use crate::{Digest, Error, Namespace, Store};

/// Servers commonly allow 100 streams on a connection.
const COMMANDS_ON_A_CONNECTION: usize = 64;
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

    /// Fails unless it answers, and says that it runs commands.
    pub fn try_out(&self, store: &Store) -> Result<(), String> {
        match self.ask(store, |server, place| executor(server)?.instance(place)) {
            Ok(instance) if instance.executes => Ok(()),
            Ok(_) => Err("it is a cache, and runs no commands".into()),
            Err(FarmError::Cache(error)) => Err(error.to_string()),
            Err(_) => Err(self.remote.last_failure.lock().clone()),
        }
    }

    /// One try. A broken stream or a server's restart is no end of it.
    pub fn execute(
        &self,
        store: &Store,
        (commission, properties): (&Commission<'_>, &Properties),
        stop: &AtomicBool,
        tell: &dyn Fn(Progress),
    ) -> Result<Delivery, FarmError> {
        if self.activity.lock().has_given_up_on(properties) {
            return Err(FarmError::Unmatched);
        }
        let doubts = self.sent.lock().doubts;
        commission.shared.iter().chain([&commission.inputs]).try_for_each(|folder| self.send(store, folder))?;
        let action = self.describe(store, commission, properties)?;
        tell(Progress::Sent);
        let watch = Watch::new((&self.activity, self.options.wait), (properties, commission.timeout), stop, tell);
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
        watch.end();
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
