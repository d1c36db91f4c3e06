//! Runs a graph of actions, each only if something it looked at has changed.
//!
//! The engine knows nothing of CMake, gtest or Starlark, and never touches the terminal: all that it has to say is a
//! stream of [`Event`]s.

mod account;
mod action;
mod chosen;
mod device;
mod disk;
mod event;
mod execute;
mod failures;
mod farm;
mod gather;
mod graph;
mod hidden_faults;
mod hints;
mod judge;
mod keys;
mod layers;
mod libraries;
mod lookup;
mod manifest;
mod memory_kills;
mod origin;
mod problem;
mod publish;
mod results;
mod runner;
mod scheduler;
mod secrets;
mod snapshot;
mod toolchain;
mod view;
mod world;

pub use account::{Account, Change, Learnt, Trace};
pub use action::{Action, Info, JOBS_VARIABLE, Pool, Resources, Show, Sources};
pub use chosen::Chosen;
pub use device::{DeviceOrder, DeviceRequest, Lease};
pub use disk::{Disk, RealPath, Seen};
pub use event::{Event, Failure, Finished, Memory, TestPlan};
pub use farm::{Dispatcher, Placement, RUNNER_ARGUMENT, Worker};
pub use forge_sandbox::{
    Choice as SandboxChoice, Command, Console, Error as RunError, Exit, Furnishing, Item, Kind, Layer, Observer, Run,
    Secrets, UNLIMITED, View, ViewPath, limit_names,
};
pub use gather::Gatherer;
pub use graph::{Background, Expanded, Expansion, Graph, Link, NodeId, Rescue, Work};
pub use judge::{Bench, Case, Judge, Judgement, Verdict};
pub use manifest::Manifest;
pub use origin::Origin;
pub use problem::{Blame, Location, Problem};
pub use publish::OutputFolder;
pub use results::Results;
pub use runner::{Builds, CachingRunner, Policy, Tests};
pub use scheduler::{Limits, schedule};
pub use snapshot::{Program, Replay, SideEffect, Snapshot, fuzz as fuzz_snapshot};
pub use toolchain::{FutureToolchain, ROOT_VERSION, Toolchain};
pub use view::ActionView;
pub use world::{OUTPUT_FOLDER, Workspace, World};
