//! What a project's Ninja file says, in the form that `forge compare` sets against a plain build's.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use forge_engine::{Blame, Problem, ViewPath};

use super::import::{Project, in_build_folder};

impl Project {
    /// The first output and the command of each compile and link. A response file's text stands in for its name.
    pub(crate) fn command_lines(&self) -> Result<Vec<(BString, BString)>, Problem> {
        let imported = self.imported();
        let mut lines = Vec::new();
        for edge in imported.manifest.edges.iter() {
            let Some(output) = edge.all_outputs().next() else { continue };
            if !matches!(imported.kind(edge), "compile" | "link") {
                continue;
            }
            let variable = |name| {
                imported
                    .manifest
                    .variable(edge, name)
                    .map_err(|why| Problem::new(Blame::Action, why).about(self.label()))
            };
            let mut command = variable("command")?;
            let response_file = variable("rspfile")?;
            if !response_file.is_empty() {
                let reference = [b"@", response_file.as_slice()].concat();
                command = command.replacen(reference, variable("rspfile_content")?, 1).into();
            }
            lines.push((output.clone(), command));
        }
        Ok(lines)
    }

    /// The files that the project's custom commands declare.
    pub(crate) fn custom_outputs(&self) -> BTreeSet<ViewPath> {
        let imported = self.imported();
        let mut outputs = BTreeSet::new();
        for edge in imported.manifest.edges.iter() {
            if super::compiles::rule_of(&imported.manifest, edge) == b"CUSTOM_COMMAND" {
                outputs.extend(edge.all_outputs().map(|output| in_build_folder(output)));
            }
        }
        outputs
    }
}
