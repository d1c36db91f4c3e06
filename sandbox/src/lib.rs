//! Runs one command in isolation: a view goes in, and a layer and a footprint come out.

mod cell;
mod choice;
mod console;
mod cores;
mod disk_space;
mod fuse;
mod helper;
mod layer;
mod limits;
mod memory;
mod output;
mod path;
mod recorder;
mod run;
mod secrets;
mod trace;
mod upper;
mod view;

pub use choice::{Choice, Observer};
pub use console::Console;
pub use cores::step_aside;
pub use helper::{
    ENTER_NAME, HELPER_NAME, NETWORK_FILES, USER_ID, command_in_root, enter_main, helper_main, tune_allocator,
};
pub use layer::Layer;
pub use limits::{ResourceLimits, UNLIMITED, limit_names};
pub use output::Output;
pub use path::ViewPath;
pub use run::{CHANGED_ROOT, Command, Error, Exit, Furnishing, Interference, PinnedRoot, Run, Sandbox};
pub use secrets::Secrets;
pub use view::{Ask, Content, Item, Kind, Question, View};
