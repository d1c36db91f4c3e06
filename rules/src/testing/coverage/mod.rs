//! Turns the counters that each shard leaves into a report, with the `gcov` of the compiler that made them.

mod gcov;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::Entry;
use forge_engine::{
    Action, Blame, Dependency, Expanded, GraphContext, Info, Layer, NodeId, Problem, Show, View, ViewPath, Work,
};

pub use self::gcov::{Coverage, FileCoverage};
use crate::ninja::Project;

/// It has a folder for each process, in which a counter file has its whole path.
pub(super) const COUNTERS: &str = "/forge/test/counters";
const LIST: &str = "/forge/test/counter files";
const REPORT: &str = "/forge/test/gcov";

/// `$0` is the compiler. Only files under /forge are reported.
const SCRIPT: &str = r#"
if "$0" --version | grep -q clang; then set -- "$("$0" -print-prog-name=llvm-cov)" gcov -b
else
  set -- "gcov-$("$0" -dumpversion)" --json-format
  command -v "$1" >/dev/null || set -- gcov --json-format
fi
xargs -0 "$@" --stdout --relative-only --source-prefix /forge < "/forge/test/counter files" > /forge/test/gcov"#;

/// The nodes whose layers hold a report, of all targets.
pub(crate) type Reports = Rc<RefCell<Vec<NodeId>>>;

/// Without builds it does nothing, which is how it is outside `forge coverage`.
#[derive(Clone, Default)]
pub(crate) struct CoverageCollector {
    /// Each project that the test uses, with the nodes that see its build folder.
    pub builds: Vec<(Rc<Project>, Vec<NodeId>)>,
    pub reports: Reports,
}

impl CoverageCollector {
    pub(super) fn add_reports(
        &self,
        context: &mut GraphContext<'_>,
        label: &str,
        runs: &[NodeId],
    ) -> Result<Vec<NodeId>, Problem> {
        let mut added = Vec::new();
        for (project, built) in &self.builds {
            let Some(compiler) = project.compiler()? else { continue };
            for &run in runs {
                let (layer, files) = beside_their_notes(context, project, built, run)?;
                if files.is_empty() {
                    continue;
                }
                let info = Info { target: label.to_owned(), kind: "coverage".into(), name: context.name_of(run) };
                let mut action = Action::new(info, ["/bin/sh", "-ec", SCRIPT, &compiler].map(Into::into).into());
                action.conventions = &crate::TOOL_CONVENTIONS;
                project.apply_toolchain(&mut action);
                action.files.push((ViewPath::new(LIST), bstr::join("\0", files.iter().map(ViewPath::as_bytes)).into()));
                (action.inputs, action.outputs, action.show) = (files, vec![ViewPath::new(REPORT)], Show::Never);
                let name = action.info.to_string();
                let counters = context.graph.add(Work::expand(|_, _| Ok(Expanded::Layer { name, layer })));
                let inputs = built.iter().copied().chain([counters]);
                added.push(context.graph.add_with(Work::Run(Arc::new(action)), Dependency::Input, inputs));
            }
        }
        self.reports.borrow_mut().extend(&added);
        Ok(added)
    }
}

/// The counters of a shard that belong to a project, each with a link to its notes, and the paths of those counters.
fn beside_their_notes(
    context: &GraphContext<'_>,
    project: &Project,
    built: &[NodeId],
    run: NodeId,
) -> Result<(Layer, Vec<ViewPath>), Problem> {
    let views = Vec::from_iter(built.iter().map(|node| project.view_after(context, *node)));
    let (mut layer, mut files) = (Layer::default(), Vec::new());
    for (path, entry) in context.layer(run).into_iter().flat_map(|layer| layer.written.iter()) {
        let path = ViewPath::forge().join(path);
        let original = path.under(COUNTERS).and_then(|inside| inside.split_once_str("/")?.1.strip_suffix(b".gcda"));
        let Some(notes) = original.map(|stem| ViewPath::new([b"/", stem, b".gcno"].concat())) else { continue };
        if views.iter().any(|view| matches!(view.look_up(&notes), Ok(Some(_)))) {
            layer.insert(&path.join("..").join(notes.name()), Entry::Link(notes.as_bytes().into()));
            layer.insert(&path, entry.clone());
            files.push(path);
        }
    }
    Ok((layer, files))
}

/// The sum of the reports that were made.
pub(crate) fn merge(reports: &Reports, context: &GraphContext<'_>) -> Result<Coverage, Problem> {
    let mut coverage = BTreeMap::new();
    for node in reports.borrow().iter() {
        if let Some(Entry::File { digest, .. }) =
            context.layer(*node).and_then(|layer| layer.get(&ViewPath::new(REPORT)))
        {
            gcov::add(&mut coverage, context.world.store.open_blob(digest)?)
                .map_err(|error| Problem::new(Blame::Action, format!("the output of gcov cannot be read: {error}")))?;
        }
    }
    Ok(coverage)
}
