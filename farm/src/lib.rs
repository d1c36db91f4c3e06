//! Runs the commands of actions on a farm: a service of the Remote Execution API, with its workers.
//!
//! What the farm is asked to run is always forge's own program, which sandboxes the real command on the worker. Lookups,
//! keys and verdicts stay on the client, so a result is the same wherever it was made.
//!
//! | Module           | Job                                                                     |
//! |------------------|-------------------------------------------------------------------------|
//! | `executor`       | The engine's `Executor` for a farm, and what the actions of a build share |
//! | `remote_sandbox` | Sends one command, and tries again until it has really run              |
//! | `input_set`      | Which part of the workspace is sent                                     |
//! | `input_root`     | That part of an action's view, as a tree that the farm can stage        |
//! | `protocol`       | The files that the client and the worker exchange                       |
//! | `worker`         | The other end: runs the command in a sandbox on the worker              |

mod executor;
mod input_root;
mod input_set;
mod protocol;
mod remote_sandbox;
mod worker;

pub use executor::RemoteExecutor;
pub use protocol::WORKER_ARGUMENT;
pub use worker::Worker;
