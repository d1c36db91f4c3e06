//! Ninja files: reading them, and turning their edges into actions.

mod command_lines;
mod compiles;
mod discovery;
mod dyndep;
mod edge;
mod edges;
mod for_tests;
mod import;
mod indexed;
mod lexer;
mod link_maps;
mod links;
mod manifest;
mod on_demand;
mod order;
mod parser;
mod reconfigure;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use compiles::Compile;
pub(crate) use for_tests::{BuildInTest, Compiling};
pub(crate) use import::Project;
pub(crate) use link_maps::{is_as_linked, map_of};
pub(crate) use on_demand::Unbuilt;
pub(crate) use target::{Export, build_edges, build_target};

/// What follows a NUL is the text of every file that the first one includes.
pub fn fuzz(bytes: &[u8]) {
    let files = Vec::from_iter(bytes.splitn(2, |&byte| byte == 0));
    let read = |name: &[u8]| Ok(files.get(usize::from(name != b"build.ninja")).map(|text| text.to_vec()));
    let Ok(mut manifest) = parser::parse(b"build.ninja", &read) else { return };
    compiles::instrument(&mut manifest);
    for edge in manifest.edges.iter() {
        for name in ["command", "depfile", "rspfile_content"] {
            manifest.variable(edge, name).map(|value| edge::without_launcher(&value).len()).ok();
        }
    }
}
