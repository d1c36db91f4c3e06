//! Runs one command in isolation: a view goes in, and a layer and a footprint come out.

mod fuse;
mod helper;
mod layer;
mod output;
mod path;
mod run;
mod view;

pub use fuse::FuseSandbox;
pub use helper::{HELPER_NAME, USER_ID, helper_main};
pub use layer::Layer;
pub use path::ViewPath;
pub use run::{Command, Error, Exit, Run, Sandbox};
pub use view::{Ask, Content, FIXED_TIME, Item, Kind, Question, View};
