//! Ninja files: reading them, and turning their edges into actions.

mod discovery;
mod edge;
mod import;
mod lexer;
mod manifest;
mod parser;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use import::Project;
pub(crate) use target::{Export, build_target};
