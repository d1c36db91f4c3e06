//! One call to `Execute` or `WaitExecution`, followed until its operation ends or its stream does.

use std::time::{Duration, Instant};

use bazel_remote_apis::google::longrunning::operations_client::OperationsClient;
use bazel_remote_apis::google::longrunning::{CancelOperationRequest, Operation, operation};
use futures::{FutureExt, StreamExt, TryFutureExt};
use prost::Message;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::client::backend::{Keyspace, RequestError, RequestResult};
use crate::client::grpc::Grpc;
use crate::wire::reapi::capabilities_client::CapabilitiesClient;
use crate::wire::reapi::execution_client::ExecutionClient;
use crate::wire::reapi::execution_stage::Value as StageName;
use crate::wire::{number_of, reapi, to_message};
use forge_cache::Digest;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// After this long with no update, the server is asked whether it is still there. Silence alone is no failure, since a
/// command may run for hours.
const SILENCE: Duration = Duration::from_secs(20);
/// How long to spend on cancelling an operation. After Ctrl-C there is little more time than this.
const TIME_TO_CANCEL: Duration = Duration::from_secs(1);

/// How far a command has come on the farm.
#[derive(Clone, PartialEq, Eq)]
pub enum Stage {
    Queued,
    /// A worker has the command. The string is the worker's name, which may be empty.
    Running(String),
    /// The command is queued or running, and the server does not say which.
    Untold,
}

/// How one stream of updates about an operation ended.
pub(super) enum StreamEnd {
    /// The command ran, with any exit status.
    Ended(Box<reapi::ActionResult>),
    /// The server could not run the command.
    Failed(Code, String),
    /// The stream broke after at least one update. The operation goes on, so the caller opens another stream.
    Interrupted,
    /// The observer stopped waiting, and the server was asked to cancel the operation.
    Abandoned,
}

/// Receives the updates about an operation, and decides for how long to wait for it.
pub(super) trait OperationObserver {
    /// The name of the operation, once the server has given one.
    fn operation_name(&self) -> Option<String>;

    fn on_update(&self, name: String, stage: Option<Stage>);

    fn keeps_waiting(&self) -> bool;
}

fn failed(code: Code, message: &str) -> StreamEnd {
    StreamEnd::Failed(code, if message.is_empty() { code.description() } else { message }.to_owned())
}

fn stage_of(operation: &Operation) -> Option<Stage> {
    let metadata =
        operation.metadata.as_ref().and_then(|any| reapi::ExecuteOperationMetadata::decode(&*any.value).ok());
    let metadata = metadata.unwrap_or_default();
    match metadata.stage() {
        StageName::Unknown => Some(Stage::Untold),
        StageName::CacheCheck | StageName::Queued => Some(Stage::Queued),
        StageName::Executing => Some(Stage::Running(metadata.partial_execution_metadata.unwrap_or_default().worker)),
        StageName::Completed => None,
    }
}

/// The outcome of an operation that is done.
fn end_of(operation: Operation) -> StreamEnd {
    let response = match operation.result {
        Some(operation::Result::Error(status)) => return failed(status.code.into(), &status.message),
        Some(operation::Result::Response(any)) => reapi::ExecuteResponse::decode(&*any.value).unwrap_or_default(),
        None => reapi::ExecuteResponse::default(),
    };
    // The status is checked first, since a result that comes with a bad status may still have the exit code 0.
    match (response.status.filter(|status| status.code != Code::Ok as i32), response.result) {
        (Some(status), _) => failed(status.code.into(), &status.message),
        (None, Some(result)) => StreamEnd::Ended(Box::new(result)),
        (None, None) => failed(Code::Internal, "it gave no result"),
    }
}

impl Grpc {
    /// Starts `action`, or goes back to its operation if `observer` knows the name, and waits on one stream of updates.
    pub(super) fn follow(
        &self,
        keyspace: Keyspace<'_>,
        connection: usize,
        action: &Digest,
        observer: &dyn OperationObserver,
    ) -> RequestResult<StreamEnd> {
        let instance_name = self.instance(keyspace)?.name;
        let channel = self.channel(Some(connection));
        let mut client = ExecutionClient::new(channel.clone());
        let execute = reapi::ExecuteRequest {
            instance_name: instance_name.clone(),
            skip_cache_lookup: true,
            action_digest: Some(to_message(action)),
            digest_function: number_of(keyspace.function),
            ..Default::default()
        };
        self.transport.runtime.block_on(async {
            let opening = match observer.operation_name() {
                Some(name) => client.wait_execution(self.request(reapi::WaitExecutionRequest { name })).boxed(),
                None => client.execute(self.request(execute)).boxed(),
            };
            let mut operations = opening.map_ok(tonic::Response::into_inner).try_flatten_stream();
            let mut has_had_update = false;
            let mut last_sign_of_life = Instant::now();
            // After a stop, this waits a moment for the operation's name, without which it could not be cancelled.
            while observer.keeps_waiting()
                || (observer.operation_name().is_none() && last_sign_of_life.elapsed() < TIME_TO_CANCEL)
            {
                match timeout(CHECK_INTERVAL, operations.next()).await {
                    Ok(Some(Ok(operation))) if operation.done => return Ok(end_of(operation)),
                    Ok(Some(Ok(operation))) => {
                        observer.on_update(operation.name.clone(), stage_of(&operation));
                        has_had_update = true;
                        last_sign_of_life = Instant::now();
                    }
                    Ok(Some(Err(status))) if !is_transient(&status) => {
                        return Ok(match status.code() {
                            Code::Unimplemented => failed(Code::Unimplemented, "it is a cache, and runs no commands"),
                            Code::Unauthenticated | Code::PermissionDenied => return Err(self.classify(status)),
                            code => failed(code, status.message()),
                        });
                    }
                    Ok(_) if has_had_update => return Ok(StreamEnd::Interrupted),
                    Ok(Some(Err(status))) => return Err(RequestError::Transient(Self::reason(&status))),
                    Ok(None) => return Err(RequestError::Transient("it ended a stream without a word".into())),
                    Err(_) if last_sign_of_life.elapsed() > SILENCE => {
                        match self.ping(&channel, &instance_name).await {
                            Ok(()) => last_sign_of_life = Instant::now(),
                            // The time that an outage may take counts from here, not from when the stream opened.
                            Err(_) if has_had_update => return Ok(StreamEnd::Interrupted),
                            Err(error) => return Err(error),
                        }
                    }
                    Err(_) => {}
                }
            }
            if let Some(name) = observer.operation_name() {
                self.cancel(channel, name).await;
            }
            Ok(StreamEnd::Abandoned)
        })
    }

    /// Some servers end a command when its last stream closes, but others only when they are told to.
    async fn cancel(&self, channel: Channel, name: String) {
        let mut client = OperationsClient::new(channel);
        timeout(TIME_TO_CANCEL, client.cancel_operation(self.request(CancelOperationRequest { name }))).await.ok();
    }

    /// Checks that the server still answers on `channel`. Any answer will do, even an error.
    async fn ping(&self, channel: &Channel, instance: &str) -> RequestResult<()> {
        let request = self.request(reapi::GetCapabilitiesRequest { instance_name: instance.to_owned() });
        let answer = timeout(SILENCE, CapabilitiesClient::new(channel.clone()).get_capabilities(request)).await;
        if answer.is_err() {
            self.reconnect();
            return Err(RequestError::TimedOut(format!("it did not answer for {} s", SILENCE.as_secs())));
        }
        Ok(())
    }
}

/// Whether `status` is about the network or the server's load, and not about the command.
fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::ResourceExhausted | Code::DeadlineExceeded)
        || std::error::Error::source(status).is_some()
}
