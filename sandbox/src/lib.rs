//! Runs one command in isolation: a view goes in, and a layer and a footprint come out.
//!
//! The [`View`] is the files that the command can see, the [`Layer`] is what it wrote, and the footprint is the
//! [`Question`]s that it asked about the view. `run.rs` has the interface, and is the place to start reading.
//!
//! There are three sandboxes. `fuse/` serves the view as a filesystem, `trace/` intercepts system calls, and `rewrite/`
//! also changes them, so that it needs no namespace. All run their commands in a sandbox worker (`worker.rs`), which is
//! forge's handle on a helper process (`helper/`) that owns any namespaces and mounts. `protocol.rs` has the messages
//! between the two.

mod allocator;
mod channel;
mod choice;
mod console;
mod cores;
mod devices;
mod disk_space;
mod fuse;
mod helper;
mod initial;
mod layer;
mod limits;
mod memory;
mod mount_watch;
mod output;
mod path;
mod places;
mod processor;
mod protocol;
mod ptrace;
mod recorder;
mod rewrite;
mod run;
mod secrets;
mod stamps;
mod system_calls;
mod system_folders;
pub mod temporary;
mod trace;
mod unconfined;
mod upper;
mod view;
mod worker;

pub use allocator::Allocator;
pub use choice::Choice;
pub use cores::{allowed_cores, step_aside};
pub use devices::COMPILERS_FINDERS;
pub use helper::{ENTER_NAME, command_in, enter_main, helper_main};
pub use layer::{Layer, Stamp};
pub use limits::{ResourceLimits, UNLIMITED, limit_names};
pub use output::Output;
pub use path::ViewPath;
pub use processor::{CPUINFO, PROCESSOR_MODEL, ProcessorUse};
pub use protocol::HELPER_NAME;
pub use run::{
    CHANGED_ROOT, Command, Console, Error, Exit, Interference, Mount, Observer, PinnedRoot, Run, Sandbox, USER_ID,
};
pub use secrets::Secrets;
pub use system_folders::{ForgeFolders, NETWORK_FILES};
pub use unconfined::Unconfined;
pub use view::{Ask, Content, Item, Kind, Question, View};
