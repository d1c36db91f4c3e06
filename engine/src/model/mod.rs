//! What the rest of the engine, and its users, talk about. Nothing here runs an action or looks one up.

mod action;
mod conventions;
mod device;
mod event;
mod metadata;
mod problem;
mod selection;
mod shared_files;
mod test;
mod toolchain;
pub mod variables;

pub use self::action::{Action, Info, JOBS_VARIABLE, OutputEdit, Pool, Resources, Show, Sources};
pub use self::conventions::{ScriptRunner, ToolConventions};
pub use self::device::{DeviceRequest, Lease, RemoteDeviceRequest, grant_in_pinned_toolchain};
pub use self::event::{Event, Failure, Finished, TestPlan};
pub use self::metadata::{ActionMetadata, MemoryUse, Origin, Placement};
pub use self::problem::{Blame, Location, Problem};
pub use self::selection::Selection;
pub use self::shared_files::SharedFiles;
pub use self::test::{Case, DISABLED, ProcessLauncher, TestOutcome, TestRunner, Verdict};
pub(crate) use self::toolchain::{FIXED_ENVIRONMENT, generated_etc_file, is_in_a_fresh_folder};
pub use self::toolchain::{FutureToolchain, ROOT_VERSION, Toolchain};

/// An absolute path on the machine. It has the same form as a path in a view.
pub type RealPath = forge_sandbox::ViewPath;

/// A node of a build's graph.
pub type NodeId = petgraph::graph::NodeIndex<u32>;
