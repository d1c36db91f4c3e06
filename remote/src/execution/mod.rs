//! The client of a farm: a server of the Remote Execution API that runs commands.
//!
//! A command's outputs stay on the farm until something opens them. The farm's own cache of results is never used:
//! each command has a random salt, and `do_not_cache`.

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

use self::inputs::KnownInputs;
pub use self::inputs::{Folder, NewFolder, Source, escape_name, unescape_name};
pub use self::operation::Stage;
use self::operation::{OperationObserver, StreamEnd};
use self::watch::{Activity, Watch};
use crate::client::backend::{Backend, Fetched, Keyspace, RequestError, RequestResult};
use crate::client::grpc::Grpc;
use crate::client::{Direction, Remote};
use crate::wire::{from_message, reapi, to_message};
use forge_cache::{Digest, Error, Namespace, Store};

/// How many commands share a connection. Each holds a stream, and servers commonly allow 100 streams on a connection.
const COMMANDS_ON_A_CONNECTION: usize = 64;
const PAUSE_BEFORE_REOPENING: Duration = Duration::from_millis(200);

/// The platform properties by which a farm chooses a worker for a command.
pub type Properties = BTreeMap<String, String>;

pub struct FarmOptions {
    /// How many commands may be queued or running.
    pub jobs: usize,
    /// For how long a command may be queued while no other command of this build is running.
    pub wait: Duration,
    /// This farm's names for forge's properties. A property that is renamed to the empty string is left out.
    pub renamed: BTreeMap<String, String>,
    /// Properties to add to every command.
    pub added: Properties,
}

/// One farm, with what this build knows of it.
pub struct Farm {
    pub remote: Remote,
    pub options: FarmOptions,
    known_inputs: Mutex<KnownInputs>,
    activity: Mutex<Activity>,
    /// How many commands have been started, which spreads them over the connections.
    commands: AtomicUsize,
}

/// One command for a farm to run.
pub struct ExecuteRequest<'a> {
    pub arguments: &'a [&'a str],
    /// Folders in `inputs` that other commands have too. One command uploads each while the others wait.
    pub shared: Vec<Arc<Folder>>,
    /// The input root: the folder in which the command runs.
    pub inputs: Arc<Folder>,
    /// The path of the output file that is downloaded as soon as the command ends.
    pub report: &'a str,
    /// The path of the output folder, which stays on the farm.
    pub outputs: &'a str,
    pub timeout: Option<Duration>,
}

/// The result of a command that exited with status 0 on a farm.
pub struct ExecuteResponse {
    /// The content of the file [`ExecuteRequest::report`].
    pub report: Vec<u8>,
    /// The name of the worker, or empty if the farm does not say.
    pub worker: String,
    pub time_on_worker: Option<Duration>,
}

/// What [`Farm::execute`] tells its caller while it waits.
pub enum Progress {
    /// The farm has all the command's input files.
    Sent,
    Stage(Stage),
    /// The command has been queued for a while, and no command with its properties has started yet.
    Overdue,
}

/// Why a farm gave no result for a command.
pub enum FarmError {
    /// The build was told to stop.
    Stopped,
    /// No worker took the command in time.
    Unmatched,
    /// This attempt failed, and another may succeed.
    Failed(String),
    /// The farm cannot be used, so another attempt would not help.
    Hopeless(String),
    /// This machine's cache failed.
    Cache(Error),
}

impl From<Error> for FarmError {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

impl Farm {
    pub fn new(remote: Remote, options: FarmOptions) -> Self {
        Self {
            remote,
            options,
            known_inputs: Mutex::default(),
            activity: Mutex::default(),
            commands: AtomicUsize::new(0),
        }
    }

    /// A command's `own` properties under this farm's names for them, with those that every command gets.
    pub fn properties(&self, own: impl IntoIterator<Item = (&'static str, String)>) -> Properties {
        let mut all = Properties::new();
        for (name, value) in own {
            let name = self.options.renamed.get(name).map_or(name, String::as_str);
            if !name.is_empty() {
                all.insert(name.to_owned(), value);
            }
        }
        all.extend(self.options.added.clone());
        all
    }

    /// Fails unless the farm answers, and says that it runs commands.
    pub fn try_out(&self, store: &Store) -> Result<(), String> {
        match self.ask(store, "get_capabilities", |server, keyspace| executor(server)?.instance(keyspace)) {
            Ok(instance) if instance.executes => Ok(()),
            Ok(_) => Err("it is a cache, and runs no commands".into()),
            Err(FarmError::Cache(error)) => Err(error.to_string()),
            Err(_) => Err(self.remote.last_failure.lock().clone()),
        }
    }

    /// Uploads a command's inputs, runs it once, and waits for its result. If the stream breaks or the server restarts,
    /// this goes back to waiting for the same operation.
    pub fn execute(
        &self,
        store: &Store,
        request: &ExecuteRequest<'_>,
        properties: &Properties,
        stop: &AtomicBool,
        tell: &dyn Fn(Progress),
    ) -> Result<ExecuteResponse, FarmError> {
        if self.activity.lock().has_given_up_on(properties) {
            return Err(FarmError::Unmatched);
        }
        let generation = self.known_inputs.lock().generation;
        for folder in &request.shared {
            self.upload_folder(store, folder)?;
        }
        self.upload_folder(store, &request.inputs)?;
        let action = self.upload_action(store, request, properties)?;
        tell(Progress::Sent);
        let watch = Watch::new(&self.activity, self.options.wait, properties, request.timeout, stop, tell);
        let connections = self.options.jobs.div_ceil(COMMANDS_ON_A_CONNECTION);
        let connection = self.commands.fetch_add(1, Relaxed) % connections;
        let result = loop {
            // An operation that the server has named is followed even after a stop, in order to cancel it.
            if stop.load(Relaxed) && watch.operation_name().is_none() {
                return Err(watch.why_it_was_abandoned());
            }
            let outcome = self.ask(store, "execute", |server, keyspace| {
                executor(server)?.follow(keyspace, connection, &action, &watch)
            })?;
            match outcome {
                StreamEnd::Ended(result) => break result,
                StreamEnd::Interrupted => std::thread::sleep(PAUSE_BEFORE_REOPENING),
                StreamEnd::Abandoned => return Err(watch.why_it_was_abandoned()),
                StreamEnd::Failed(Code::Unimplemented, why) => {
                    return Err(FarmError::Hopeless(self.remote.printable(&why)));
                }
                StreamEnd::Failed(_, why) => {
                    // Any failure may mean a lost input: not every server uses the specification's status for that.
                    self.known_inputs.lock().invalidate(generation);
                    return Err(FarmError::Failed(self.remote.printable(&why)));
                }
            }
        };
        watch.end();
        self.read_response(store, request, *result)
    }

    /// Uploads the `Command` and `Action` messages for `request`, and returns the digest of the action.
    fn upload_action(
        &self,
        store: &Store,
        request: &ExecuteRequest<'_>,
        properties: &Properties,
    ) -> Result<Digest, FarmError> {
        let mut platform = reapi::Platform::default();
        for (name, value) in properties {
            platform.properties.push(reapi::platform::Property { name: name.clone(), value: value.clone() });
        }
        let platform = Some(platform);
        let mut output_paths = vec![request.report.to_owned(), request.outputs.to_owned()];
        output_paths.sort();
        let arguments = request.arguments.iter().map(|word| (*word).to_owned()).collect();
        #[allow(deprecated, reason = "servers before version 2.2 of the API look for the platform here")]
        let command = reapi::Command { arguments, output_paths, platform: platform.clone(), ..Default::default() };
        let command = command.encode_to_vec();
        let action = reapi::Action {
            command_digest: Some(to_message(&store.function.digest(&command))),
            input_root_digest: Some(to_message(&request.inputs.digest)),
            timeout: request.timeout.map(|it| protobuf::Duration { seconds: it.as_secs().cast_signed(), nanos: 0 }),
            do_not_cache: true,
            salt: uuid::Uuid::new_v4().into(),
            platform,
        };
        let action = action.encode_to_vec();
        let action_digest = store.function.digest(&action);
        let messages = [(store.function.digest(&command), command), (action_digest, action)];
        self.ask(store, "write_batch", |server, keyspace| server.write_batch(keyspace, &messages))?;
        Ok(action_digest)
    }

    /// Downloads the report of a command that has ended. If it left none, the error quotes its stderr.
    fn read_response(
        &self,
        store: &Store,
        request: &ExecuteRequest<'_>,
        result: reapi::ActionResult,
    ) -> Result<ExecuteResponse, FarmError> {
        let report = result.output_files.iter().find(|file| file.path == request.report);
        let report = match report.and_then(|file| from_message(file.digest.as_ref())) {
            Some(report) if result.exit_code == 0 => report,
            _ => return Err(self.runner_failure(store, result)),
        };
        let metadata = result.execution_metadata.unwrap_or_default();
        Ok(ExecuteResponse {
            report: self.read_output(store, &report)?,
            worker: self.remote.printable(&metadata.worker),
            time_on_worker: time_on_worker(&metadata),
        })
    }

    fn runner_failure(&self, store: &Store, result: reapi::ActionResult) -> FarmError {
        let stderr = from_message(result.stderr_digest.as_ref()).and_then(|blob| self.read_output(store, &blob).ok());
        let stderr = stderr.unwrap_or(result.stderr_raw);
        let why = format!(
            "forge's runner exited with status {} {}",
            result.exit_code,
            String::from_utf8_lossy(&stderr).trim()
        );
        FarmError::Failed(self.remote.printable(why.trim()))
    }

    fn read_output(&self, store: &Store, blob: &Digest) -> Result<Vec<u8>, FarmError> {
        match self.ask(store, "read_output", |server, keyspace| executor(server)?.read_whole(keyspace, blob))? {
            Fetched::Found(bytes) => Ok(bytes),
            Fetched::Absent | Fetched::Corrupt => Err(FarmError::Failed("it has lost the result".into())),
        }
    }

    /// Sends `request` to the farm, with retries. It always uses the default namespace: namespaces keep results apart,
    /// and a farm is trusted with no results.
    fn ask<T>(
        &self,
        store: &Store,
        operation: &'static str,
        request: impl Fn(&dyn Backend, Keyspace<'_>) -> RequestResult<T>,
    ) -> Result<T, FarmError> {
        let keyspace = Keyspace { function: store.function, namespace: &Namespace::default() };
        let answer =
            self.remote.ask(Direction::Read, operation, |server| request(server, keyspace)).map_err(Error::from)?;
        answer.ok_or_else(|| FarmError::Hopeless(self.remote.last_failure.lock().clone()))
    }
}

fn time_on_worker(metadata: &reapi::ExecutedActionMetadata) -> Option<Duration> {
    let seconds = |time: protobuf::Timestamp| time.seconds as f64 + f64::from(time.nanos) / 1e9;
    let start = seconds(metadata.worker_start_timestamp?);
    let end = seconds(metadata.worker_completed_timestamp?);
    Duration::try_from_secs_f64(end - start).ok()
}

/// `server` as a client of the Remote Execution API, which is the only protocol that runs commands.
fn executor(server: &dyn Backend) -> RequestResult<&Grpc> {
    server.grpc().ok_or_else(|| RequestError::Refused("a bucket runs no commands".into()))
}
