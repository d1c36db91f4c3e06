//! Turns one edge of a Ninja file into an action.

use std::rc::Rc;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use forge_engine::{Action, ActionView, Blame, Pool, Problem, Show, ViewPath, Work, temporary};

use super::compiles::{kind_of, rule_of};
use super::edges::Edge;
use super::for_tests::only_lists_tests;
use super::import::{Imported, Project, in_build_folder};
use super::manifest::Manifest;
use super::{link_maps, links};

impl Project {
    /// The work of the edge `index`: an action made from `template`, or a join if the edge has nothing to run.
    pub(super) fn work_for_edge(
        self: &Rc<Self>,
        imported: &Imported,
        index: usize,
        template: &Action,
        view: &ActionView,
    ) -> Result<Work, Problem> {
        let edge = &imported.manifest.edges[index];
        let reader = EdgeReader::new(&imported.manifest, edge);
        // The configure action's footprint and `globs.rs` do the job of the edges that regenerate the Ninja file.
        if !reader.variable("generator")?.is_empty() {
            return Ok(Work::Join);
        }
        for input in edge.all_inputs() {
            let input = in_build_folder(input);
            if !imported.producers.contains_key(&input) && view.resolve(&temporary::in_view(&input))?.is_none() {
                return Err(reader.problem(format!("needs {input}, which is missing and which nothing makes")));
            }
        }
        // A phony edge only groups its inputs.
        if edge.rule.is_none() {
            return Ok(Work::Join);
        }

        let action = self.action_for_edge(imported, &reader, template)?;
        let dyndep_file = reader.variable("dyndep")?;
        if dyndep_file.is_empty() {
            Ok(Work::Run(Arc::new(action)))
        } else {
            Ok(self.after_dyndep(index, action, in_build_folder(&dyndep_file)))
        }
    }

    fn action_for_edge(
        &self,
        imported: &Imported,
        reader: &EdgeReader<'_>,
        template: &Action,
    ) -> Result<Action, Problem> {
        let edge = reader.edge;
        let kind = imported.kind(edge);
        let mut action = template.clone();
        // An edge that makes a link to a library needs only the library's name.
        action.inputs = if kind == "symlink" { Vec::new() } else { imported.input_files(edge) };
        action.outputs = edge.all_outputs().map(|output| in_build_folder(output)).collect();
        let command = reader.variable("command")?;
        action.arguments = words_to_run(&with_guarded_removal(without_launcher(&command)));
        apply_kind(&mut action, kind, rule_of(&imported.manifest, edge));
        action.runs_any_tool = imported.runs_any_tool(edge);
        // A compiler, a linker and a listing of tests fail when one of their processes does. Any other tool is traced,
        // which also shows what it asks about the processor.
        action.may_hide_faults = action.runs_any_tool && !only_lists_tests(edge);
        action.info.name = match action.inputs.first() {
            Some(source) if kind == "compile" => self.compile_name(source),
            _ => reader.first_output.clone(),
        };
        if kind == "compile" && self.pads_arrays.get() {
            action.output_edit = action.inputs.first().and_then(link_maps::edit_for_the_object_of);
        }

        let response_file = reader.variable("rspfile")?;
        let depfile = reader.variable("depfile")?;
        let pool = reader.variable("pool")?;
        // Ninja reads an edge's output to its end, unless the edge has the terminal.
        action.waits_for_output = action.runs_any_tool && pool != "console";
        if kind == "compile" || !depfile.is_empty() {
            set_regenerated(&mut action, imported);
        }
        if !response_file.is_empty() {
            action.files.push((in_build_folder(&response_file), reader.variable("rspfile_content")?));
            action.discard.push(in_build_folder(&response_file));
        }
        action.is_a_plain_link = links::is_plain(&action, rule_of(&imported.manifest, edge), &command, &response_file);
        if !depfile.is_empty() {
            action.folders.extend(in_build_folder(&depfile).parent());
            // With `deps`, Ninja takes the depfile into its log and deletes it, so it is no output here either.
            if !reader.variable("deps")?.is_empty() {
                action.discard.push(in_build_folder(&depfile));
            }
        }
        if !pool.is_empty() {
            let Some(&depth) = imported.manifest.pools.get(&pool) else {
                return Err(reader.problem(format!("names the unknown pool `{pool}`")));
            };
            // In Ninja, a depth of 0 sets no limit.
            if depth > 0 {
                action.resources.pools.push(Pool { name: format!("{} {pool}", self.label()), depth });
            }
        }
        Ok(action)
    }

    /// The name that the user sees for the compile of `source`: its path from the project, the build or the workspace.
    fn compile_name(&self, source: &ViewPath) -> String {
        for folder in [&self.source_folder, &ViewPath::build(), &ViewPath::sources()] {
            if let Some(relative) = source.under(folder) {
                return relative.to_string();
            }
        }
        source.to_string()
    }
}

/// Reads the variables of one edge, and names the edge by its first output in any problem.
struct EdgeReader<'a> {
    manifest: &'a Manifest,
    edge: &'a Edge,
    first_output: String,
}

impl<'a> EdgeReader<'a> {
    fn new(manifest: &'a Manifest, edge: &'a Edge) -> Self {
        let first_output = edge.all_outputs().next().map(BString::to_string).unwrap_or_default();
        Self { manifest, edge, first_output }
    }

    fn variable(&self, name: &str) -> Result<BString, Problem> {
        self.manifest.variable(self.edge, name).map_err(|message| self.problem(format!("has no command: {message}")))
    }

    /// `message` is the end of a sentence about the edge.
    fn problem(&self, message: String) -> Problem {
        Problem::new(Blame::Action, format!("{} {message}", self.first_output))
    }
}

/// Sets what follows from an edge's kind and rule: how its action is run, checked and shown.
fn apply_kind(action: &mut Action, kind: &'static str, rule: &[u8]) {
    // A compile's output may be held in memory: an object file is smaller than the compiler process that made it.
    action.writes_little = kind == "compile";
    action.is_serial = kind == "compile" || rule.ends_with(b"_STATIC_LIBRARY_LINKER");
    action.is_compile_or_link = matches!(kind, "compile" | "link");
    action.info.kind = kind.into();
    // A compiler's warnings are worth repeating on a cache hit. What a generator prints is not.
    action.show = if kind == "custom" { Show::WhenRun } else { Show::Always };
}

/// Tells `action` which existing files the build regenerates, so that it does not use a stale copy of one.
fn set_regenerated(action: &mut Action, imported: &Imported) {
    action.regenerated = imported.regenerated.clone();
    // A generator may read its own old output, to leave it alone if it is the same.
    for output in &action.outputs {
        if imported.regenerated.contains(output) {
            Arc::make_mut(&mut action.regenerated).remove(output);
        }
    }
}

impl Imported {
    /// The explicit inputs of `edge`, without the names of phony edges.
    fn input_files(&self, edge: &Edge) -> Vec<ViewPath> {
        let is_a_file = |input: &ViewPath| {
            self.producers.get(input).is_none_or(|&producer| self.manifest.edges[producer].rule.is_some())
        };
        edge.inputs.iter().map(|input| in_build_folder(input)).filter(is_a_file).collect()
    }

    /// See [`Action::runs_any_tool`].
    pub fn runs_any_tool(&self, edge: &Edge) -> bool {
        // CMake puts a target's `PRE_LINK` and `POST_BUILD` commands in its link step, and `:` where it has none.
        let has_own_commands = |name: &str| edge.own_variable(name.as_bytes()).is_some_and(|value| value != ":");
        self.kind(edge) == "custom" || has_own_commands("PRE_LINK") || has_own_commands("POST_BUILD")
    }

    /// See [`kind_of`].
    pub fn kind(&self, edge: &Edge) -> &'static str {
        kind_of(&self.manifest, edge)
    }
}

/// Makes the `cmake -E rm -f FILE` at the start of `command` run only if the file exists. CMake starts itself to remove
/// an old archive before each new one, and in a sandbox there is hardly ever one to remove.
fn with_guarded_removal(command: &[u8]) -> Vec<u8> {
    let is_a_word = |text: &[u8]| text.iter().all(|byte| is_plain(byte) && *byte != b' ');
    if let Some(commands) = command.strip_prefix(b": && ")
        && let Some((removal, rest)) = commands.split_once_str(" && ")
        && let Some((cmake, file)) = removal.split_once_str(" -E rm -f ")
        && cmake.ends_with(b"/cmake")
        && is_a_word(cmake)
        && is_a_word(file)
    {
        return [b"{ [ ! -e ", file, b" ] && [ ! -h ", file, b" ] || ", removal, b"; } && ", rest].concat();
    }
    command.to_vec()
}

/// Whether `byte` means nothing to the shell, other than a space between words.
fn is_plain(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b" _+-./=:,@%".contains(byte)
}

/// The arguments that run `command`. As in Make, a command that needs nothing of the shell runs without one.
fn words_to_run(command: &[u8]) -> Vec<BString> {
    if command.starts_with(b"/") && command.iter().all(is_plain) {
        command.split(|byte| *byte == b' ').filter(|word| !word.is_empty()).map(BString::from).collect()
    } else {
        vec!["/bin/sh".into(), "-c".into(), command.into()]
    }
}

/// Takes ccache and sccache off the start of `command`. forge does their job, and a hit of theirs would hide what the
/// compiler reads.
pub(super) fn without_launcher(command: &[u8]) -> &[u8] {
    match command.split_once_str(" ") {
        Some((first, rest)) if matches!(first.rsplit_str("/").next(), Some(b"ccache" | b"sccache")) => {
            without_launcher(rest.trim_start())
        }
        _ => command,
    }
}
