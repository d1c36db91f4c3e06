//! The scheduler against a fake runner.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forge_cache::{Key, Store};
use forge_sandbox::ViewPath;
use parking_lot::Mutex;

use super::*;
use crate::exec::{Destination, Failed, Job, Lookup, RunContext, RunOutcome, Runner, Success};
use crate::graph::{Dependency, Expanded, Graph};
use crate::model::{Action, ActionMetadata, Blame, Info, Pool, Problem, RealPath};
use crate::state::Usage;
use crate::view::{Workspace, World};

/// An action's name says how it behaves: `hit…`, `fail…`, `slow…` (in the records), `big…` (in memory), `far…`.
#[derive(Default)]
struct FakeRunner {
    started: Mutex<Vec<String>>,
    running: Mutex<usize>,
    most_at_once: Mutex<usize>,
}

fn success(seconds: Option<f64>) -> Success {
    Success {
        result: Arc::default(),
        seconds,
        output: "".into(),
        regenerated: vec![],
        footprint: vec![],
        test_outputs: None,
        memory: Default::default(),
        metadata: ActionMetadata::new(Key::of(&0), true).into(),
        keepable: None,
    }
}

impl Runner for FakeRunner {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        let name = &job.action.info.name;
        Ok(if name.starts_with("hit") {
            Lookup::Hit(success(None))
        } else {
            Lookup::Miss { recipe_key: Key::of(name) }
        })
    }

    fn run(&self, job: &Job, _: &RunContext) -> Result<RunOutcome, Problem> {
        let name = job.action.info.name.clone();
        self.started.lock().push(name.clone());
        *self.running.lock() += 1;
        std::thread::sleep(Duration::from_millis(5));
        let mut most = self.most_at_once.lock();
        *most = (*most).max(*self.running.lock());
        *self.running.lock() -= 1;
        if name.starts_with("fail") || (name == "needy" && job.visible.nodes().count() == 1) {
            let problem = Problem::new(Blame::Action, "failed");
            let absent = vec![ViewPath::build()];
            return Ok(RunOutcome::Failed(Box::new(Failed {
                layer: Default::default(),
                problem,
                seconds: 0.0,
                output: "".into(),
                cases: vec![],
                absent,
                footprint: vec![],
                address: None,
                test_outputs: None,
                filter: None,
                memory: Default::default(),
                metadata: ActionMetadata::new(Key::of(&0), true),
            })));
        }
        Ok(RunOutcome::Succeeded(success(Some(0.0))))
    }

    fn usage(&self, action: &Action) -> Option<Usage> {
        let is = |start| action.info.name.starts_with(start);
        Some(Usage {
            seconds: if is("slow") { 100.0 } else { 1.0 },
            memory: if is("big") { 60 } else { 1 },
            ..Usage::default()
        })
    }

    fn destination(&self, action: &Action) -> Destination {
        if action.info.name.starts_with("far") { Destination::Farm } else { Destination::ThisMachine(None) }
    }

    fn remember_needs(&self, _: &Failed, _: Vec<ViewPath>) -> Result<(), Problem> {
        Ok(())
    }
}

fn action(name: &str) -> Action {
    Action::new(Info { target: "//:t".into(), kind: "fake".into(), name: name.into() }, vec![])
}

fn add(graph: &mut Graph, name: &str, dependencies: &[NodeId]) -> NodeId {
    graph.add_with(Work::Run(Arc::new(action(name))), Dependency::Input, dependencies.iter().copied())
}

struct Ran {
    order: Vec<String>,
    most_at_once: usize,
    events: Vec<Event>,
}

fn run(graph: &mut Graph, roots: &[NodeId], cores: usize, keep_going: bool) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let world = World::new(
        Arc::new(Store::open(folder.path(), forge_cache::DigestFunction::Blake3).unwrap()),
        Workspace::new(RealPath::new("/w"), vec![]),
    );
    let runner = FakeRunner::default();
    let mut events = Vec::new();
    let context = GraphContext { graph, world: &world, events: &mut |event| events.push(event) };
    let limits = Limits { cores, memory: 100, lookup_threads: 1, remote_jobs: 4, keep_going };
    schedule(context, roots, &runner, &limits, &AtomicBool::new(false)).unwrap();
    Ran { order: runner.started.into_inner(), most_at_once: runner.most_at_once.into_inner(), events }
}

#[test]
fn only_needed_misses_run_and_dependencies_come_first() {
    let mut graph = Graph::default();
    let first = add(&mut graph, "first", &[]);
    let hit = add(&mut graph, "hit", &[]);
    add(&mut graph, "unwanted", &[first]);
    let last = add(&mut graph, "last", &[first, hit, first]);
    assert_eq!(run(&mut graph, &[last], 4, false).order, ["first", "last"]);
    assert!(graph.is_done(last));
}

#[test]
fn the_longest_recorded_path_starts_first() {
    let mut graph = Graph::default();
    let gate = add(&mut graph, "gate", &[]);
    let other = add(&mut graph, "other", &[]);
    let early = add(&mut graph, "early", &[]);
    let slow = add(&mut graph, "slow", &[early]);
    let order = run(&mut graph, &[slow, gate, other], 1, false).order;
    assert_eq!(order[0], "early");
}

#[test]
fn cores_memory_pools_and_equal_recipes_each_limit_what_runs_at_once() {
    let at_once = |cores, shape: &dyn Fn(usize) -> Action| {
        let mut graph = Graph::default();
        let roots: Vec<_> = (0..6).map(|n| graph.add(Work::Run(Arc::new(shape(n))))).collect();
        let ran = run(&mut graph, &roots, cores, false);
        assert_eq!(ran.order.len(), 6);
        ran.most_at_once
    };
    let with = |n: usize, cores, pool| Action {
        resources: crate::Resources {
            is_exclusive: false,
            cores,
            memory: None,
            pools: Vec::from_iter::<Option<Pool>>(pool),
            device: None,
        },
        ..action(&n.to_string())
    };
    assert!(at_once(2, &|n| with(n, None, None)) <= 2);
    assert_eq!(at_once(4, &|n| with(n, Some(99), None)), 1);
    assert_eq!(at_once(4, &|n| with(n, None, Some(Pool { name: "link".into(), depth: 1 }))), 1);
    assert_eq!(at_once(4, &|n| action(&format!("big{n}"))), 1);
    assert_eq!(at_once(4, &|_| action("twin")), 1);
    let lock = || with(0, None, Some(Pool { name: "lock".into(), depth: 1 })).resources;
    assert_eq!(at_once(4, &|n| Action { resources: lock(), ..action(&format!("far{n}")) }), 1);
    assert_eq!(at_once(4, &|_| action("far twin")), 1);
}

#[test]
fn a_failure_stops_new_work_unless_asked_to_keep_going() {
    for (keep_going, expected) in [(false, &["fail"][..]), (true, &["fail", "other"])] {
        let mut graph = Graph::default();
        let fail = add(&mut graph, "fail", &[]);
        let roots = [add(&mut graph, "after", &[fail]), add(&mut graph, "other", &[])];
        assert_eq!(run(&mut graph, &roots, 1, keep_going).order, expected);
    }
}

#[test]
fn an_expanding_node_waits_for_what_it_adds() {
    let mut graph = Graph::default();
    let expanding = graph.add(Work::expand(|context, node| {
        let added = add(context.graph, "added", &[]);
        context.graph.depend(node, Dependency::Input, added);
        Ok(Expanded::Then(Work::Join))
    }));
    let last = add(&mut graph, "last", &[expanding]);
    assert_eq!(run(&mut graph, &[last], 2, false).order, ["added", "last"]);
}

#[test]
fn a_failed_action_runs_again_after_a_discovered_dependency() {
    let mut graph = Graph::default();
    let producer = add(&mut graph, "producer", &[]);
    let needy = add(&mut graph, "needy", &[]);
    graph.set_discovery(needy, Rc::new(move |_, absent| Ok(vec![(absent[0].clone(), producer)])));
    assert_eq!(run(&mut graph, &[needy], 2, false).order, ["needy", "producer", "needy"]);
    assert!(graph.is_done(needy));
}

#[test]
fn a_cycle_is_named() {
    let mut graph = Graph::default();
    let a = add(&mut graph, "a", &[]);
    let b = add(&mut graph, "b", &[a]);
    graph.depend(a, Dependency::Input, b);
    let Some(Event::Problem(problem)) = run(&mut graph, &[a], 1, false).events.pop() else { panic!("no problem") };
    assert!(problem.message.ends_with("//:t fake a → //:t fake b → //:t fake a"), "{problem}");
}
