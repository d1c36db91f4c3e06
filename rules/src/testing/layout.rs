//! Which cases of a GoogleTest program share a process.
//!
//! A pass is cached for a whole shard, so moving a case voids two passes. The layout is therefore stored in the cache, where
//! other machines find it, and only shards that must run anyway are packed anew.
//!
//! Format 1 is a [`Stored`] in postcard. One list of the cache leads to a target's latest, and one to that for each build of its
//! program.

use forge_cache::{Key, References, Store};
use forge_engine::{GraphContext, NodeId, Problem};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::timings::{self, LEAST_TIME};
use super::{Name, Tester};
use crate::lessons;

/// The number of cases in a group while their times are unknown.
const USUAL_GROUP_SIZE: usize = 64;
const LARGEST_GROUP_SIZE: usize = 1000;
/// A group should take this many times as long as its start.
const STARTS_IN_A_GROUP: f64 = 10.0;
/// In seconds. A sandbox adds about this much to the start of a process.
const START_OF_A_SANDBOX: f64 = 0.01;
/// A group is packed anew if it is this many times longer or shorter than it should be.
const TOLERANCE: f64 = 3.0;
/// Shards are packed anew if that takes this part off the slowest, and at least so many seconds.
const LEAST_GAIN: f64 = 0.2;
const LEAST_SECONDS_GAINED: f64 = 0.5;

/// The positions of the cases of each shard, in rising order.
pub(super) type Shards = Vec<Vec<usize>>;

#[derive(Clone, Copy, Serialize)]
pub(super) enum Split {
    /// This many shards, of cases from any suite.
    Shards(usize),
    /// Small groups, each of one suite. The size is the target's own, if it sets one.
    Groups(Option<usize>),
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    /// For each case of each shard: a hash of its name, and its seconds if it has ever passed.
    shards: Vec<Vec<(u64, Option<f32>)>>,
    /// Whether the shards have been packed by time. If not, they take the cases in turn.
    is_packed: bool,
    /// In seconds, for a process with no case.
    start: f32,
}

pub(super) struct Layout {
    pub shards: Shards,
    names: Vec<Name>,
    times: Vec<Option<f32>>,
    split: Split,
    earlier: Stored,
    is_packed: bool,
    /// The keys of the two lists that lead to the stored layout. `None` if this layout is not to be stored.
    lists: Option<[Key; 2]>,
    is_stored_for_this_build: bool,
}

fn hash_of(name: &Name) -> u64 {
    forge_engine::short_hash(&Key::of(name))
}

/// As GoogleTest's own sharding does.
pub(super) fn in_turn(cases: usize, shards: usize) -> Shards {
    (0..shards).map(|shard| (shard..cases).step_by(shards).collect()).collect()
}

impl Layout {
    /// `listing` is the node that has listed the cases.
    pub fn of(
        names: Vec<Name>,
        split: Split,
        tester: &Tester,
        listing: NodeId,
        context: &GraphContext<'_>,
    ) -> Result<Self, Problem> {
        let mut layout = Self {
            shards: Vec::new(),
            times: vec![None; names.len()],
            names,
            split,
            earlier: Stored::default(),
            is_packed: false,
            lists: None,
            is_stored_for_this_build: false,
        };
        let is_filtered_shard = matches!(split, Split::Shards(_)) && tester.options.filter.is_some();
        // Partitions must agree, and a shared cache may change between the start of one and of the next.
        if tester.options.partition.is_some() || is_filtered_shard || matches!(split, Split::Shards(0 | 1)) {
            layout.shards = layout.without_a_past(tester);
            return Ok(layout);
        }
        let of_the_target = Key::of(&("layout", 1, tester.label(), split));
        let of_this_build = Key::of(&(of_the_target, context.record_of(listing)));
        let store = &context.world.store;
        let exact = load(store, &of_this_build, false)?;
        layout.is_stored_for_this_build = exact.is_some();
        layout.earlier = match exact {
            Some(exact) => exact,
            None => load(store, &of_the_target, true)?.unwrap_or_default(),
        };
        if tester.options.filter.is_none() {
            layout.lists = Some([of_this_build, of_the_target]);
        }
        layout.follow_the_earlier();
        Ok(layout)
    }

    pub fn names_of(&self, shard: &[usize]) -> Vec<Name> {
        shard.iter().map(|case| self.names[*case].clone()).collect()
    }

    fn without_a_past(&self, tester: &Tester) -> Shards {
        let partitions = tester.options.partition.map_or(1, |partition| partition.count);
        let timings = tester.options.timings.of(tester.label());
        match (self.split, timings) {
            (Split::Shards(count @ 2..), Some(timings)) => {
                let times = Vec::from_iter(self.names.iter().map(|name| timings.of(name)));
                timings::pack(&times, count.next_multiple_of(partitions).min(times.len()))
            }
            (Split::Shards(count), _) => in_turn(self.names.len(), count),
            (Split::Groups(size), timings) => {
                let groups = self.new_groups(Vec::from_iter(0..self.names.len()), size);
                let Some(timings) = timings else { return groups };
                let name_of = |case: &usize| self.names[*case].clone();
                groups.iter().flat_map(|group| timings.split(group, &name_of, partitions)).collect()
            }
        }
    }

    fn new_groups(&self, cases: Vec<usize>, size: Option<usize>) -> Shards {
        let suites = cases.chunk_by(|a, b| self.names[*a].suite == self.names[*b].suite);
        suites.flat_map(|suite| suite.chunks(size.unwrap_or(USUAL_GROUP_SIZE))).map(<[usize]>::to_vec).collect()
    }

    /// Gives each case its earlier shard and time. New cases form new groups, or join the quickest shard.
    fn follow_the_earlier(&mut self) {
        let mut known = FxHashMap::default();
        for (shard, cases) in self.earlier.shards.iter().enumerate() {
            known.extend(cases.iter().map(|(hash, time)| (*hash, (shard, *time))));
        }
        let mut shards = vec![Vec::new(); self.earlier.shards.len()];
        let mut new = Vec::new();
        for (case, name) in self.names.iter().enumerate() {
            match known.get(&hash_of(name)) {
                Some(&(shard, time)) => {
                    shards[shard].push(case);
                    self.times[case] = time;
                }
                None => new.push(case),
            }
        }
        shards.retain(|cases| !cases.is_empty());
        match self.split {
            Split::Groups(size) => {
                shards.extend(self.new_groups(new, size));
                shards.sort_unstable();
            }
            Split::Shards(count) if self.earlier.is_packed && shards.len() == count => {
                self.is_packed = true;
                if let Some(quickest) = shards.iter_mut().min_by(|a, b| self.time_of(a).total_cmp(&self.time_of(b))) {
                    quickest.extend(new);
                    quickest.sort_unstable();
                }
            }
            Split::Shards(count) => shards = in_turn(self.names.len(), count),
        }
        self.shards = shards;
    }

    fn time_of(&self, cases: &[usize]) -> f64 {
        cases.iter().map(|case| f64::from(self.times[*case].unwrap_or(0.0)).max(LEAST_TIME)).sum()
    }

    /// Packs anew the shards that are far from their best size, and have no pass to lose. `are_cached` says that of each of
    /// the shards with the given numbers.
    pub fn balance(
        &mut self,
        are_cached: impl Fn(&Self, &[usize]) -> Result<Vec<bool>, Problem>,
    ) -> Result<(), Problem> {
        match self.split {
            _ if self.lists.is_none() => {}
            Split::Groups(Some(_)) => {}
            Split::Groups(None) => {
                let misfits = self.misfit_groups();
                let are_cached = are_cached(self, &misfits)?;
                let mut loose = Vec::new();
                for (group, _) in misfits.into_iter().zip(are_cached).filter(|(_, is_cached)| !is_cached) {
                    loose.append(&mut self.shards[group]);
                }
                loose.sort_unstable();
                self.shards.retain(|group| !group.is_empty());
                self.shards.extend(self.groups_by_time(&loose));
                self.shards.sort_unstable();
            }
            Split::Shards(count) => {
                let times = Vec::from_iter((0..self.names.len()).map(|case| self.time_of(&[case])));
                let packed = timings::pack(&times, count);
                let slowest = |shards: &Shards| shards.iter().map(|shard| self.time_of(shard)).fold(0.0, f64::max);
                let gain = slowest(&self.shards) - slowest(&packed);
                let is_worth_it = gain >= LEAST_SECONDS_GAINED && gain >= LEAST_GAIN * slowest(&self.shards);
                if is_worth_it && !are_cached(self, &Vec::from_iter(0..count))?.contains(&true) {
                    self.shards = packed;
                    self.is_packed = true;
                }
            }
        }
        Ok(())
    }

    /// In seconds.
    fn best_time_of_a_group(&self) -> f64 {
        STARTS_IN_A_GROUP * (f64::from(self.earlier.start) + START_OF_A_SANDBOX)
    }

    /// The groups that are too slow, and those that are too quick and have another such group in their suite.
    fn misfit_groups(&self) -> Vec<usize> {
        let best = self.best_time_of_a_group();
        let mut misfits = Vec::new();
        let mut too_quick: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
        for (number, group) in self.shards.iter().enumerate() {
            let is_timed = group.iter().all(|case| self.times[*case].is_some());
            let time = self.time_of(group);
            if is_timed && time > best * TOLERANCE && group.len() > 1 {
                misfits.push(number);
            } else if is_timed && time < best / TOLERANCE && group.len() < LARGEST_GROUP_SIZE / 2 {
                too_quick.entry(&self.names[group[0]].suite).or_default().push(number);
            }
        }
        misfits.extend(too_quick.into_values().filter(|groups| groups.len() > 1).flatten());
        misfits
    }

    fn groups_by_time(&self, cases: &[usize]) -> Shards {
        let best = self.best_time_of_a_group();
        let mut groups = Vec::new();
        for suite in cases.chunk_by(|a, b| self.names[*a].suite == self.names[*b].suite) {
            let mut group = Vec::new();
            let mut time = 0.0;
            for &case in suite {
                if self.time_of(&[case]) >= best {
                    groups.push(vec![case]);
                    continue;
                }
                group.push(case);
                time += self.time_of(&[case]);
                if time >= best || group.len() == LARGEST_GROUP_SIZE {
                    groups.push(std::mem::take(&mut group));
                    time = 0.0;
                }
            }
            if !group.is_empty() {
                groups.push(group);
            }
        }
        groups
    }

    /// Stores the layout, with the times of those `runs` of its shards that have passed.
    pub fn save(&self, runs: &[NodeId], is_shareable: bool, context: &GraphContext<'_>) -> Result<(), Problem> {
        let Some(lists) = self.lists else { return Ok(()) };
        let mut measured = FxHashMap::default();
        let mut starts = Vec::new();
        for &run in runs {
            let cases = context.cases(run);
            measured.extend(cases.iter().map(|case| (Name::of(case), case.seconds as f32)));
            starts.extend(context.seconds_of(run).map(|all| all - cases.iter().map(|case| case.seconds).sum::<f64>()));
        }
        starts.sort_by(f64::total_cmp);
        let entry_of = |case: &usize| {
            let name = &self.names[*case];
            (hash_of(name), measured.get(name).copied().or(self.times[*case]))
        };
        let stored = Stored {
            shards: self.shards.iter().map(|shard| shard.iter().map(entry_of).collect()).collect(),
            is_packed: self.is_packed,
            start: starts.get(starts.len() / 2).map_or(self.earlier.start, |median| median.max(0.0) as f32),
        };
        if self.is_stored_for_this_build && stored == self.earlier {
            return Ok(());
        }
        let key = Key::of(&(lists, &stored));
        let mut references = if is_shareable { References::default() } else { References::local() };
        for list in lists {
            references.list(list, &key);
        }
        let store = &context.world.store;
        store.put(&key, &stored, references, store.index.batch())?;
        Ok(())
    }
}

/// The latest layout of a `list`. For a new build the shared cache comes first, since the passes there follow its layout.
fn load(store: &Store, list: &Key, shared_comes_first: bool) -> Result<Option<Stored>, Problem> {
    let mut tiers = Vec::from_iter(store.tiers());
    if shared_comes_first {
        // The local tier goes last.
        tiers.rotate_left(1);
    }
    for tier in tiers {
        if let Some(stored) = lessons::latest(store, tier, list)? {
            return Ok(Some(stored));
        }
    }
    Ok(None)
}
