//! Runs a graph of actions, each only if something it looked at has changed.
//!
//! The engine knows nothing of CMake, gtest or Starlark, and never touches the terminal: all that it has to say is a
//! stream of [`Event`]s.

mod action;
mod disk;
mod event;
mod gather;
mod graph;
mod keys;
mod layers;
mod libraries;
mod problem;
mod publish;
mod results;
mod runner;
mod scheduler;
mod snapshot;
mod undeclared;
mod view;
mod world;

pub use action::{Action, Case, Info, Judge, Judgement, Pool, Resources, Show, Sources, Verdict};
pub use disk::{Disk, RealPath, Seen};
pub use event::{Event, Failure, Finished};
pub use forge_sandbox::{Exit, Item, Kind, Layer, Run, View, ViewPath};
pub use gather::Gatherer;
pub use graph::{Expanded, Expansion, Graph, Link, NodeId, Rescue, Work};
pub use problem::{Blame, Location, Problem};
pub use publish::OutputFolder;
pub use results::Results;
pub use runner::LocalRunner;
pub use scheduler::{Limits, schedule};
pub use snapshot::{Replay, Snapshot};
pub use view::ActionView;
pub use world::{OUTPUT_FOLDER, Workspace, World};
