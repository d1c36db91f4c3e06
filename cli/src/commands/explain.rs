//! `forge explain`: from each root cause to all that ran for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use forge_cache::{Store, Tier};
use forge_engine::{Change, ExecutionRecord, Info, Problem, Subject, World};
use forge_remote::Remote;
use forge_rules::Catalogue;

use super::answer;
use crate::arguments::Common;
use crate::caches::Caches;
use crate::history::{History, Run, sentence};
use crate::report;
use crate::request::request;
use crate::settings::Settings;

const MOST_CAUSES: usize = 20;
const MOST_PLACES: usize = 10;
const MOST_NAMES: usize = 3;
const MOST_REMOTE_LOOKUPS: usize = 10;

type Ran<'a> = (&'a Info, &'a Run);

pub fn explain(label: &str, common: &Common, settings: &Settings) -> Result<(), Problem> {
    let caches = Caches::new(settings, common)?;
    let store = caches.open()?;
    let request = request(settings, common, &[label.to_owned()])?;
    let mut catalogue = Catalogue::new(&World::new(store.clone(), settings.workspace()), &request)?;
    let targets = catalogue.select(&request).and_then(|labels| catalogue.closure(labels))?;
    let history = History::load(&store, settings)?;
    let own = || history.runs().filter(|(info, _)| targets.contains(&info.target));
    let Some(build) = own().map(|(_, run)| run.build).max() else {
        let has_hits = history.actions.values().any(|past| targets.contains(&past.info.target));
        answer(match has_hits {
            true => format!("Nothing of {label} has run in this checkout: all of it came from a cache."),
            false => format!("{label} has not been built in this checkout."),
        });
        return Ok(());
    };
    let mut ran = Vec::from_iter(own().filter(|(_, run)| run.build == build));
    ran.sort_by(|(_, a), (_, b)| a.start.total_cmp(&b.start));
    let when = match history.builds - build {
        0 => "In the last build that had anything to look at".to_owned(),
        1 => "One build ago".to_owned(),
        ago => format!("{ago} builds ago"),
    };
    answer(format_args!(
        "{when}, {} for {label}:",
        if ran.len() == 1 { "1 action ran".into() } else { format!("{} actions ran", ran.len()) }
    ));
    let (roots, followers) = causes(&ran, &store);
    for (cause, first) in roots.iter().take(MOST_CAUSES) {
        answer(format_args!("\n{}", printable(&chain(cause, first, &followers, &ran))));
    }
    if roots.len() > MOST_CAUSES {
        answer(format_args!("\nand {} more causes", roots.len() - MOST_CAUSES));
    }
    show_places(&ran);
    if let Some(remote) = &caches.remote {
        let firsts = BTreeSet::from_iter(roots.values().flatten().copied());
        compare_with_remote(firsts.into_iter().take(MOST_REMOTE_LOOKUPS).map(|index| ran[index]), remote, &store);
    }
    Ok(())
}

fn show_places(ran: &[Ran<'_>]) {
    let mut placed =
        Vec::from_iter(ran.iter().filter_map(|(info, run)| Some((info, run.metadata.placement.as_ref()?))));
    placed.sort_by(|(_, a), (_, b)| b.queued_seconds.total_cmp(&a.queued_seconds));
    if !placed.is_empty() {
        answer(format_args!("\n{} ran on the farm, and these waited longest:", placed.len()));
        placed.iter().take(MOST_PLACES).for_each(|(info, it)| answer(format_args!("  {info} {}", report::placed(it))));
    }
}

/// What a remote cache holds is a stranger's text.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

/// The actions that each root cause made run, and for each action those that ran because of it.
fn causes(ran: &[Ran<'_>], store: &Store) -> (BTreeMap<String, Vec<usize>>, Vec<BTreeSet<usize>>) {
    let (mut roots, mut followers) = (BTreeMap::<_, Vec<_>>::new(), vec![BTreeSet::new(); ran.len()]);
    let (mut writers, mut by_id) = (HashMap::new(), HashMap::new());
    for (index, (_, run)) in ran.iter().enumerate() {
        // A source is nobody's doing. Anything else that no clue explains is put down to what the action waited for.
        let writer_of = |change: &Change| {
            let is_made = match &change.subject {
                Subject::Path(path) => path.under_forge().is_some() && path.under("/forge/src").is_none(),
                Subject::Action | Subject::Device => false,
            };
            let waited_for = if is_made { run.metadata.after.and_then(|id| by_id.get(&id)) } else { None };
            change.clues.iter().find_map(|clue| writers.get(clue)).or(waited_for).copied()
        };
        match run.changes(store) {
            Ok(changes) => changes.iter().for_each(|change| match writer_of(change) {
                Some(writer) => _ = BTreeSet::insert(&mut followers[writer], index),
                None => roots.entry(sentence(change)).or_default().push(index),
            }),
            Err(why) => roots.entry(why.to_owned()).or_default().push(index),
        }
        writers.extend(run.metadata.wrote.iter().map(|clue| (*clue, index)));
        by_id.insert(run.id, index);
    }
    (roots, followers)
}

fn chain(cause: &str, first: &[usize], followers: &[BTreeSet<usize>], ran: &[Ran<'_>]) -> String {
    // Each at its greatest distance, so that a test comes after the link of all that it loads.
    let mut depths = BTreeMap::from_iter(first.iter().map(|index| (*index, 0)));
    for (index, followers) in followers.iter().enumerate() {
        let Some(depth) = depths.get(&index).map(|depth| depth + 1) else { continue };
        followers
            .iter()
            .for_each(|it| _ = depths.entry(*it).and_modify(|known| *known = depth.max(*known)).or_insert(depth));
    }
    let mut steps = BTreeMap::<_, Vec<&str>>::new();
    for (index, depth) in depths {
        let Info { target, kind, name } = ran[index].0;
        steps.entry((depth, kind, target)).or_default().push(name);
    }
    let step = |((_, kind, target), names): ((_, _, _), Vec<&str>)| match names.len() {
        count if count > MOST_NAMES => {
            format!("\n  → {count} × {kind} in {target}: {}, …", names[..MOST_NAMES].join(", "))
        }
        _ => format!("\n  → {kind} {} in {target}", names.join(", ")),
    };
    cause.to_owned() + &String::from_iter(steps.into_iter().map(step))
}

fn compare_with_remote<'a>(ran: impl Iterator<Item = Ran<'a>>, remote: &Remote, store: &Store) {
    answer(format_args!("\nAgainst the latest runs in {}:", remote.options.address));
    for (info, run) in ran {
        let tiers = store.tiers().filter(|tier| matches!(tier, Tier::Remote(_)));
        let mut theirs = tiers.flat_map(|tier| ExecutionRecord::all_of(store, tier, &run.metadata.identity));
        let theirs =
            theirs.find(|it| Some(*it) != run.metadata.record).and_then(|it| ExecutionRecord::load(store, &it));
        let own = run.metadata.record.and_then(|it| ExecutionRecord::load(store, &it));
        let difference = match own.zip(theirs).map(|(own, theirs)| own.changes_since(&theirs, store)).as_deref() {
            None => "it has no other run of this action".into(),
            Some([]) => "no difference, so its result came later or has been evicted".into(),
            Some([only]) => sentence(only),
            Some([first, rest @ ..]) => format!("{}, and {} more differences", sentence(first), rest.len()),
        };
        answer(printable(&format!("  {info}: {difference}")));
    }
    remote.take_warning().into_iter().for_each(|warning| answer(format_args!("  {warning}")));
}
