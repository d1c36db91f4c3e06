//! From BUILD files to a graph of actions.
//!
//! Loading runs each package's Starlark and gives its targets. Analysis runs each needed target's rule, which adds
//! nodes to the graph. The rules themselves are Starlark, in `prelude/`; Rust holds only what expands the graph while
//! the build runs (`ninja`, `testing`, `fetch`).

mod analysis;
mod catalogue;
pub mod cmake_cache;
mod comparison;
mod conventions;
mod editing;
mod evaluation;
mod fetch;
mod for_the_desk;
#[doc(hidden)]
pub mod fuzzing;
mod gpu;
mod in_place;
mod label;
mod lessons;
mod loading;
mod lock;
mod ninja;
mod plan;
mod request;
mod starlark_error;
pub mod suggest;
mod testing;
pub mod text_file;

pub use analysis::get_ready_to_load;
pub use catalogue::{Catalogue, Declared};
pub use comparison::{ComparedInstall, ComparedProject, ComparedTest, ComparisonPlan, STAGE, Setting};
pub use conventions::TOOL_CONVENTIONS;
pub use editing::{CompileCommand, Compiles, Configured};
pub use evaluation::{STACK_SIZE, Watchdog};
pub use fetch::{FetchOptions, explain as problem_of};
pub use gpu::request_from as gpu_request_from;
pub use in_place::Installer;
pub use label::{Label, Pattern};
pub use lock::LockPlan;
pub use plan::{Plan, Requested, Test};
pub use request::Request;
pub use testing::coverage::{Coverage, FileCoverage};
pub use testing::{Partition, TagFilter, TestOptions, TestOutput, Timings, unused_card_problem};
