//! The action of one edge.

use std::rc::Rc;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use forge_engine::{Action, ActionView, Blame, Pool, Problem, Show, ViewPath, Work};

use super::compiles::rule_of;
use super::import::{Imported, Project, in_build_folder};
use super::manifest::Edge;

impl Project {
    pub(super) fn work(
        self: &Rc<Self>,
        imported: &Imported,
        index: usize,
        template: &Action,
        view: &ActionView,
    ) -> Result<Work, Problem> {
        let Imported { manifest, producers, .. } = imported;
        let edge = &manifest.edges[index];
        let first_output = edge.all_outputs().next().map(BString::to_string).unwrap_or_default();
        let failure = |message: String| Problem::new(Blame::Action, format!("{first_output} {message}"));
        let variable =
            |name| manifest.variable(edge, name).map_err(|message| failure(format!("has no command: {message}")));
        // Configure's footprint does the job of the edges that check globs and regenerate.
        if !variable("generator")?.is_empty() {
            return Ok(Work::Join);
        }
        for input in
            edge.all_inputs().map(|input| in_build_folder(input)).filter(|input| !producers.contains_key(input))
        {
            if view.resolve(&input)?.is_none() {
                return Err(failure(format!("needs {input}, which is missing and which nothing makes")));
            }
        }
        if edge.rule.is_none() {
            return Ok(Work::Join);
        }

        let (mut action, kind) = (template.clone(), imported.kind(edge));
        let is_a_file = |input: &ViewPath| producers.get(input).is_none_or(|&edge| manifest.edges[edge].rule.is_some());
        action.inputs = edge.inputs.iter().map(|input| in_build_folder(input)).filter(is_a_file).collect();
        if kind == "symlink" {
            // It needs only the library's name.
            action.inputs.clear();
        }
        action.outputs = edge.all_outputs().map(|output| in_build_folder(output)).collect();
        action.arguments = words_to_run(&without_idle_removal(without_launcher(&variable("command")?)));
        // An object is smaller than the compiler that held it.
        action.writes_little = kind == "compile";
        action.is_serial = kind == "compile" || rule_of(manifest, edge).ends_with(b"_STATIC_LIBRARY_LINKER");
        action.ignores_times_of_tools = matches!(kind, "compile" | "link");
        // A compiler or a linker fails when one of its processes does.
        action.may_hide_faults = kind == "custom";
        action.info.kind = kind.into();
        action.info.name = match action.inputs.first().filter(|_| kind == "compile") {
            Some(source) => [&self.source_folder, &ViewPath::build(), &ViewPath::sources()]
                .into_iter()
                .find_map(|folder| source.under(folder))
                .map_or_else(|| source.to_string(), ToString::to_string),
            None => first_output.clone(),
        };
        // A generator's chatter is no warning to repeat.
        action.show = if kind == "custom" { Show::WhenRun } else { Show::Always };

        let (response_file, depfile, pool) = (variable("rspfile")?, variable("depfile")?, variable("pool")?);
        if kind == "compile" || !depfile.is_empty() {
            action.regenerated = imported.regenerated.clone();
            // A generator may read its own old output, to leave it alone if it is the same.
            for own in action.outputs.iter().filter(|output| imported.regenerated.contains(output)) {
                Arc::make_mut(&mut action.regenerated).remove(own);
            }
        }
        if !response_file.is_empty() {
            action.files.push((in_build_folder(&response_file), variable("rspfile_content")?));
            action.discard.push(in_build_folder(&response_file));
        }
        if !depfile.is_empty() {
            action.folders.extend(in_build_folder(&depfile).parent());
            // As in Ninja, which takes such a file into its log.
            action.discard.extend((!variable("deps")?.is_empty()).then(|| in_build_folder(&depfile)));
        }
        if !pool.is_empty() {
            let depth =
                *manifest.pools.get(&pool).ok_or_else(|| failure(format!("names the unknown pool `{pool}`")))?;
            action
                .resources
                .pools
                .extend((depth > 0).then(|| Pool { name: format!("{} {pool}", self.label()), depth }));
        }
        Ok(match variable("dyndep")? {
            file if file.is_empty() => Work::Run(Arc::new(action)),
            file => self.after_dyndep(index, action, in_build_folder(&file)),
        })
    }
}

impl Imported {
    pub fn kind(&self, edge: &Edge) -> &'static str {
        let kind = rule_of(&self.manifest, edge);
        match kind {
            _ if kind.ends_with(b"_COMPILER") => "compile",
            _ if kind.ends_with(b"_SCAN") || kind.ends_with(b"_DYNDEP") => "scan",
            _ if kind.contains_str("_LINK") => "link",
            _ if kind.starts_with(b"CMAKE_SYMLINK") => "symlink",
            _ => "custom",
        }
    }
}

/// CMake starts itself to remove an old archive before each new one. Here there is hardly ever one to remove.
fn without_idle_removal(command: &[u8]) -> Vec<u8> {
    let removal = || {
        let (removal, rest) = command.strip_prefix(b": && ")?.split_once_str(" && ")?;
        let (cmake, file) = removal.split_once_str(" -E rm -f ")?;
        let is_a_word = |text: &[u8]| text.iter().all(|byte| is_plain(byte) && *byte != b' ');
        let guarded = [b"{ [ ! -e ", file, b" ] && [ ! -h ", file, b" ] || ", removal, b"; } && ", rest];
        (cmake.ends_with(b"/cmake") && is_a_word(cmake) && is_a_word(file)).then(|| guarded.concat())
    };
    removal().unwrap_or_else(|| command.to_vec())
}

fn is_plain(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b" _+-./=:,@%".contains(byte)
}

/// As in Make, a command that needs nothing of the shell goes without one.
fn words_to_run(command: &[u8]) -> Vec<BString> {
    match command.starts_with(b"/") && command.iter().all(is_plain) {
        true => command.split(|byte| *byte == b' ').filter(|word| !word.is_empty()).map(BString::from).collect(),
        false => vec!["/bin/sh".into(), "-c".into(), command.into()],
    }
}

/// forge does the job of ccache and sccache, and a hit of theirs would hide what the compiler reads.
pub(super) fn without_launcher(command: &[u8]) -> &[u8] {
    match command.split_once_str(" ") {
        Some((first, rest)) if matches!(first.rsplit_str("/").next(), Some(b"ccache" | b"sccache")) => {
            without_launcher(rest.trim_start())
        }
        _ => command,
    }
}
