//! Ninja files: reading them, and turning their edges into actions.

mod compiles;
mod discovery;
mod dyndep;
mod edge;
mod import;
mod lexer;
mod manifest;
mod parser;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use compiles::Compile;
pub(crate) use import::Project;
pub(crate) use target::{Export, build_edges, build_target};
