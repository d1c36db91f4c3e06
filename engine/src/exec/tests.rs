//! A build with an executor that starts no process, which shows that nothing above an executor depends on its kind.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bstr::BString;
use forge_cache::{DigestFunction, Store};
use forge_sandbox::Error;
use parking_lot::Mutex;

use super::RunContext;
use crate::model::{Action, Info, Origin, RealPath};
use crate::view::ActionView;
use crate::{ActionCache, World};
use crate::{Build, BuildPolicy, Debugging, Dependency, Execution, Executor, Graph, Limits, Policy, Work, Workspace};

/// It only notes each command. To test the cache it lets most results be stored, which a real one must not do.
#[derive(Default)]
struct Printer(Mutex<Vec<BString>>);

impl Executor for Printer {
    fn execute(&self, action: &Action, _: &Arc<ActionView>, _: &RunContext<'_>) -> Result<Execution, Error> {
        self.0.lock().extend_from_slice(&action.arguments);
        Ok(Execution { is_uncacheable: action.info.name == "uncacheable", ..Execution::default() })
    }
}

fn commands_printed(store: &Arc<Store>) -> Vec<BString> {
    let mut graph = Graph::default();
    let mut last = None;
    for name in ["first", "uncacheable", "last"] {
        let action =
            Action::new(Info { target: "//:t".into(), kind: "fake".into(), name: name.into() }, vec![name.into()]);
        last = Some(graph.add_with(Work::Run(Arc::new(action)), Dependency::Input, last));
    }
    let printer = Printer::default();
    let build = Build {
        world: &World::new(store.clone(), Workspace::new(RealPath::new("/w"), vec![])),
        cache: &ActionCache::new(store.clone()),
        local: &printer,
        remote: None,
        policy: Policy::without_tests(BuildPolicy::Run),
        limits: Limits::of_this_machine(store, None, false),
        debugging: Debugging::None,
        origin: &Origin::default,
        interrupted: &AtomicBool::new(false),
    };
    build.run(&mut graph, last.as_slice(), &mut |_| {}).unwrap();
    assert!(graph.is_done(last.unwrap()));
    printer.0.into_inner()
}

#[test]
fn any_executor_is_scheduled_and_cached() {
    let folder = tempfile::tempdir().unwrap();
    let store = Arc::new(Store::open(folder.path(), DigestFunction::Blake3).unwrap());
    assert_eq!(commands_printed(&store), ["first", "uncacheable", "last"]);
    assert_eq!(commands_printed(&store), ["uncacheable"]);
}
