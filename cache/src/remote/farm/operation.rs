//! One call to `Execute` or `WaitExecution`, followed until its operation ends or its stream does.

use std::time::{Duration, Instant};

use bazel_remote_apis::google::longrunning::operations_client::OperationsClient;
use bazel_remote_apis::google::longrunning::{CancelOperationRequest, Operation, operation};
use futures::{FutureExt, StreamExt, TryFutureExt};
use prost::Message;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::Digest;
use crate::remote::backend::{Fault, Place, Tried};
use crate::remote::grpc::Grpc;
use crate::wire::reapi::capabilities_client::CapabilitiesClient;
use crate::wire::reapi::execution_client::ExecutionClient;
use crate::wire::reapi::execution_stage::Value as StageName;
use crate::wire::{reapi, to_message};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A command may well run for hours in silence, so after this the server is asked whether it is there.
const SILENCE: Duration = Duration::from_secs(20);
/// Ctrl-C leaves little more.
const TIME_TO_CANCEL: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq)]
pub enum Stage {
    Queued,
    /// With the worker's name, which may be empty.
    Running(String),
    /// It is one or the other, and the server does not say which.
    Untold,
}

pub(super) enum Followed {
    Ended(Box<reapi::ActionResult>),
    Failed(Code, String),
    /// The stream has ended before the operation, after it had brought something.
    Interrupted,
    Abandoned,
}

pub(super) trait Follower {
    /// Of the operation, once the server has given one.
    fn name(&self) -> Option<String>;

    fn hear(&self, name: String, stage: Option<Stage>);

    fn goes_on(&self) -> bool;
}

fn failed(code: Code, message: &str) -> Followed {
    Followed::Failed(code, if message.is_empty() { code.description() } else { message }.to_owned())
}

fn stage_of(operation: &Operation) -> Option<Stage> {
    let said = operation.metadata.as_ref().and_then(|any| reapi::ExecuteOperationMetadata::decode(&*any.value).ok());
    let said = said.unwrap_or_default();
    match said.stage() {
        StageName::Unknown => Some(Stage::Untold),
        StageName::CacheCheck | StageName::Queued => Some(Stage::Queued),
        StageName::Executing => Some(Stage::Running(said.partial_execution_metadata.unwrap_or_default().worker)),
        StageName::Completed => None,
    }
}

fn end_of(operation: Operation) -> Followed {
    let response = match operation.result {
        Some(operation::Result::Error(status)) => return failed(status.code.into(), &status.message),
        Some(operation::Result::Response(any)) => reapi::ExecuteResponse::decode(&*any.value).unwrap_or_default(),
        None => reapi::ExecuteResponse::default(),
    };
    // A result beside a bad status may have the exit code 0.
    match (response.status.filter(|status| status.code != Code::Ok as i32), response.result) {
        (Some(status), _) => failed(status.code.into(), &status.message),
        (None, Some(result)) => Followed::Ended(Box::new(result)),
        (None, None) => failed(Code::Internal, "it gave no result"),
    }
}

impl Grpc {
    pub(super) fn follow(
        &self,
        place: Place<'_>,
        lane: usize,
        action: &Digest,
        follower: &dyn Follower,
    ) -> Tried<Followed> {
        let (instance_name, channel) = (self.instance(place)?.name, self.channel(Some(lane)));
        let mut client = ExecutionClient::new(channel.clone());
        let execute = reapi::ExecuteRequest {
            instance_name: instance_name.clone(),
            skip_cache_lookup: true,
            action_digest: Some(to_message(action)),
            digest_function: place.function.number(),
            ..Default::default()
        };
        self.line.runtime.block_on(async {
            let opening = match follower.name() {
                Some(name) => client.wait_execution(self.request(reapi::WaitExecutionRequest { name })).boxed(),
                None => client.execute(self.request(execute)).boxed(),
            };
            let mut operations = opening.map_ok(tonic::Response::into_inner).try_flatten_stream();
            let (mut has_heard, mut last_sign) = (false, Instant::now());
            // Without its name it could not be cancelled.
            while follower.goes_on() || (follower.name().is_none() && last_sign.elapsed() < TIME_TO_CANCEL) {
                match timeout(CHECK_INTERVAL, operations.next()).await {
                    Ok(Some(Ok(operation))) if operation.done => return Ok(end_of(operation)),
                    Ok(Some(Ok(operation))) => {
                        follower.hear(operation.name.clone(), stage_of(&operation));
                        (has_heard, last_sign) = (true, Instant::now());
                    }
                    Ok(Some(Err(status))) if !is_passing(&status) => {
                        return Ok(match status.code() {
                            Code::Unimplemented => failed(Code::Unimplemented, "it is a cache, and runs no commands"),
                            Code::Unauthenticated | Code::PermissionDenied => return Err(self.fault(status)),
                            code => failed(code, status.message()),
                        });
                    }
                    Ok(_) if has_heard => return Ok(Followed::Interrupted),
                    Ok(Some(Err(status))) => return Err(Fault::Passing(Self::reason(&status))),
                    Ok(None) => return Err(Fault::Passing("it ended a stream without a word".into())),
                    Err(_) if last_sign.elapsed() > SILENCE => match self.ping(&channel, &instance_name).await {
                        Ok(()) => last_sign = Instant::now(),
                        // The time that an outage may take counts from here, not from when the stream opened.
                        Err(_) if has_heard => return Ok(Followed::Interrupted),
                        Err(fault) => return Err(fault),
                    },
                    Err(_) => {}
                }
            }
            // Some servers end a command when its last stream closes, and others only when they are told.
            if let Some(name) = follower.name() {
                let mut client = OperationsClient::new(channel);
                timeout(TIME_TO_CANCEL, client.cancel_operation(self.request(CancelOperationRequest { name })))
                    .await
                    .ok();
            }
            Ok(Followed::Abandoned)
        })
    }

    async fn ping(&self, channel: &Channel, instance: &str) -> Tried<()> {
        let request = self.request(reapi::GetCapabilitiesRequest { instance_name: instance.to_owned() });
        let answer = timeout(SILENCE, CapabilitiesClient::new(channel.clone()).get_capabilities(request)).await;
        answer.map(drop).map_err(|_| {
            self.connect_anew();
            Fault::Silent(format!("it did not answer for {} s", SILENCE.as_secs()))
        })
    }
}

/// Whether it is about the way to the server, or its load, and not about the command.
fn is_passing(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::ResourceExhausted | Code::DeadlineExceeded)
        || std::error::Error::source(status).is_some()
}
