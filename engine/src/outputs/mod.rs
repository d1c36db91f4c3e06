//! Takes a target's outputs out of a view, and puts them in `forge-out`.

mod gather;
mod manifest;
mod publish;

pub use self::gather::Gatherer;
pub use self::manifest::Manifest;
pub use self::publish::OutputFolder;
