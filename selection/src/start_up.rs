//! Finds which steps of a program's start-up each function depends on.
//!
//! A *step* is one initialiser, or the registration of one parameterised suite. All of them run in every process, so if
//! each counted for every case, an edit to any test would rerun all. Steps that refer to the same
//! [shared section](crate::sections::Section::is_shared) form a *cluster*. A cluster counts for the functions that refer to
//! one of those sections. If one of its steps is *impure*, and so may change the process in another way, it counts for all.

use petgraph::unionfind::UnionFind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::hashing::{Hash, Hasher, sum};
use crate::record::Listing;
use crate::sections::{Name, Reference, Target};
use crate::{NotUnderstood, Program, Result, symbols};

pub(crate) struct Step {
    /// The position of its first function.
    pub function: u32,
    /// A hash of all that it has run, and of the destructors that it has left for the end.
    pub hash: Hash,
    /// A symbol that makes it impure.
    pub impurity: Option<Name>,
    pub cluster: usize,
}

pub(crate) struct StartUp {
    pub steps: Vec<Step>,
    /// The hash of each cluster, by its number.
    pub clusters: FxHashMap<usize, Hash>,
    /// The cluster of each shared section that a step refers to.
    pub cluster_of: FxHashMap<u32, usize>,
    /// The sections that run in every process and belong to no one step.
    pub common: FxHashSet<u32>,
    /// The sections that the listing has run before its end, and after it.
    pub before_exit: FxHashSet<u32>,
    pub at_exit: FxHashSet<u32>,
}

impl Program {
    pub(crate) fn sections_of<'a>(&self, functions: impl IntoIterator<Item = &'a u32>) -> FxHashSet<u32> {
        functions.into_iter().map(|function| self.functions[*function as usize].section).collect()
    }

    /// Every step calls GoogleTest, so what that refers to must not tie them together.
    fn references_of(&self, section: u32) -> &[Reference] {
        let section = &self.sections[section as usize];
        if section.is_framework { &[] } else { &section.references }
    }

    /// The `running` sections and all whose content they refer to. Of the functions that those refer to, it adds the ones
    /// that `also_run`, in the same way.
    pub(crate) fn closure(&self, running: &FxHashSet<u32>, also_run: &FxHashSet<u32>) -> FxHashSet<u32> {
        let mut found = running.clone();
        let mut to_visit = Vec::from_iter(running.iter().copied());
        while let Some(section) = to_visit.pop() {
            for reference in self.references_of(section) {
                let target = match reference.target {
                    Target::Content(target) => target,
                    Target::Entry(target) if also_run.contains(&target) => target,
                    _ => continue,
                };
                if found.insert(target) {
                    to_visit.push(target);
                }
            }
        }
        found
    }

    /// The shared sections among those of a [`Self::closure`], and among the functions that they refer to.
    pub(crate) fn shared_in<'a>(&'a self, closure: &'a FxHashSet<u32>) -> impl Iterator<Item = u32> {
        let references = closure.iter().flat_map(|section| self.references_of(*section));
        let all = references.filter_map(|reference| reference.section()).chain(closure.iter().copied());
        all.filter(|section| self.sections[*section as usize].is_shared)
    }
}

/// The variables that stand for the types of fixtures without parameters. Nothing passes through those. That of a
/// parameterised fixture is what ties its cases to the initialisers that instantiate them.
fn plain_fixtures(program: &Program, listing: &Listing) -> FxHashSet<u32> {
    let Program { sections, functions, names, .. } = program;
    let is_a_fixture = |section: &u32| symbols::identifies_a_fixture(names.text(sections[*section as usize].name));
    let mut fixtures = FxHashSet::from_iter((0..sections.len() as u32).filter(is_a_fixture));
    for step in
        listing.steps.iter().filter(|step| symbols::registers_cases(names.text(functions[step[0] as usize].name)))
    {
        for section in program.closure(&program.sections_of(step), &FxHashSet::default()) {
            fixtures.remove(&section);
        }
    }
    fixtures
}

impl StartUp {
    /// `hashes` are those of the program's sections.
    pub fn of(program: &Program, listing: &Listing, hashes: &[Hash]) -> Result<Self> {
        let functions_run =
            FxHashSet::from_iter(listing.steps.iter().flatten().chain(&listing.main).chain(&listing.exit));
        if !program.initialisers.iter().all(|initialiser| functions_run.contains(initialiser)) {
            return Err(NotUnderstood::new("an initialiser runs before the recorder, or never"));
        }
        let at_exit = program.sections_of(&listing.exit);
        let mut common = program.sections_of(&listing.main);
        let mut left_at_exit = at_exit.clone();
        let readable = |name: Name| symbols::demangled(program.names.text(name));
        let plain_fixtures = plain_fixtures(program, listing);
        let mut steps = Vec::new();
        let mut sharing = UnionFind::new(listing.steps.len());
        let mut first_user = FxHashMap::default();
        for (number, functions) in listing.steps.iter().enumerate() {
            let ran = program.sections_of(functions);
            let closure = program.closure(&ran, &at_exit);
            for section in program.shared_in(&closure).filter(|section| !plain_fixtures.contains(section)) {
                let other = *first_user.entry(section).or_insert(number);
                if sharing.union(number, other) {
                    let through = program.sections[section as usize].name;
                    tracing::debug!(
                        number,
                        other,
                        through = readable(through),
                        "two steps of the start-up share a section"
                    );
                }
            }
            let mut own = Vec::new();
            for &section in closure.iter().filter(|section| ran.contains(section) || at_exit.contains(section)) {
                left_at_exit.remove(&section);
                let found = &program.sections[section as usize];
                if found.is_framework {
                    common.insert(section);
                } else if !symbols::names_a_suite(program.names.text(found.name)) {
                    own.push(hashes[section as usize]);
                }
            }
            let impurities = closure.iter().filter_map(|section| program.sections[*section as usize].impurity);
            let impurity = impurities.min_by_key(|name| program.names.text(*name));
            let name = program.functions[functions[0] as usize].name;
            tracing::debug!(number, name = readable(name), impurity = impurity.map(readable), "a step of the start-up");
            steps.push(Step { function: functions[0], hash: sum(own), impurity, cluster: 0 });
        }
        common.extend(left_at_exit);

        let mut clusters: FxHashMap<usize, Hash> = FxHashMap::default();
        for (number, step) in steps.iter_mut().enumerate() {
            step.cluster = sharing.find_mut(number);
            // The order of the steps counts.
            let hash = clusters.entry(step.cluster).or_default();
            *hash = Hasher::default().hash(*hash).hash(step.hash).finish();
        }
        let cluster_of = first_user.into_iter().map(|(section, step)| (section, steps[step].cluster)).collect();
        let before_exit = program.sections_of(listing.steps.iter().flatten().chain(&listing.main));
        Ok(Self { steps, clusters, cluster_of, common, before_exit, at_exit })
    }

    pub fn impure_clusters(&self) -> FxHashSet<usize> {
        self.steps.iter().filter(|step| step.impurity.is_some()).map(|step| step.cluster).collect()
    }
}
