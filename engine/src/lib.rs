//! Runs a graph of actions, each only if something that it looked at has changed.
//!
//! The engine knows no build system, test framework or kind of hardware, and never touches the terminal: all that it
//! has to say is a stream of [`Event`]s. Start reading at [`Build`]. Each module uses only those above it here.
//!
//! | Module         | Job                                                                          |
//! |----------------|------------------------------------------------------------------------------|
//! | `model`        | Actions, tests, toolchains, events and problems, as plain data and traits    |
//! | `view`         | The files that an action can see, and what this build has seen of the disk   |
//! | `action_cache` | An action's keys, and finding and storing its result                         |
//! | `explain`      | A record of each run, and the differences between two                        |
//! | `outputs`      | Takes outputs out of a view, and puts them in `forge-out`                    |
//! | `state`        | What one build leaves to make the next quicker                               |
//! | `exec`         | The runners, which get one action's result from the cache or by running it   |
//! | `graph`        | The nodes of a build, and how they add more                                  |
//! | `unseen`       | What an action would have seen, had its view hidden nothing                  |
//! | `scheduler`    | Walks the graph, and hands each ready action to a runner                     |
//! | `build`        | [`Build`], which puts the runners together and starts the scheduler          |

mod action_cache;
mod build;
mod exec;
mod explain;
mod graph;
mod model;
mod outputs;
mod scheduler;
mod state;
mod unseen;
mod view;

pub use action_cache::{ActionCache, is_for_this_processor, short_hash};
pub use build::{Build, Debugging};
pub use exec::{
    BuildPolicy, DeterminismCheck, Execution, Executor, LocalExecutor, Policy, RunContext, Shell, TestPolicy,
    command_for, count_memory_kills, run_commands,
};
pub use explain::{Change, ExecutionRecord, Knowledge, Subject, changed_functions};
pub use forge_sandbox::{
    Choice as SandboxChoice, Command, Console, Error as RunError, Exit, Item, Kind, Layer, Mount, Observer, Run,
    Secrets, Stamp, UNLIMITED, View, ViewPath, limit_names, temporary,
};
pub use graph::{Background, Dependency, DependencyDiscovery, Expanded, Graph, GraphContext, Work};
pub use model::{
    Action, ActionMetadata, Blame, Case, DISABLED, DeviceRequest, Event, Failure, Finished, FutureToolchain, Info,
    JOBS_VARIABLE, Lease, Location, MemoryUse, NodeId, Origin, OutputEdit, Placement, Pool, Problem, ProcessLauncher,
    ROOT_VERSION, RealPath, RemoteDeviceRequest, Resources, ScriptRunner, Selection, SharedFiles, Show, Sources,
    TestOutcome, TestPlan, TestRunner, ToolConventions, Toolchain, Verdict, grant_in_pinned_toolchain, variables,
};
pub use outputs::{Gatherer, Manifest, OutputFolder};
pub use scheduler::Limits;
pub use state::{
    KeptGroup, KeptName, KeptResults, Program, Push, Replay, Script, SideEffect, Snapshot, StateValue, fuzz_snapshot,
    load_state, preload_state, read_state, write_state,
};
pub use unseen::{UnseenWrite, WrittenPaths};
pub use view::libraries::{is_library_name, loaded_libraries};
pub use view::{ActionView, Disk, OUTPUT_FOLDER, Seen, ViewEntry, Workspace, World, is_about_git, time_from_path};
