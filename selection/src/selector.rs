//! Turns a record into a question, which any later build of the program can answer.
//!
//! Two builds give the same answer only if the recorded processes would run the same code on the same data in both. A
//! question is a [`Question`] in postcard, in Base64 for URLs. It is stored in footprints, so [`crate::VERSION`] covers it.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use bstr::ByteSlice;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::hashing::{self, Hash, Hasher, sum};
use crate::linked::dynamic_symbols;
use crate::record::Listing;
use crate::sections::Reference;
use crate::start_up::{StartUp, Step};
use crate::{Program, Record, Result, symbols};

/// The start of a section's id. The sections that share one are answered for together, which costs a rare rerun.
type ShortId = [u8; 4];
/// The start of a hash. It only serves to tell a person what has changed.
type Check = [u8; 2];

#[derive(Serialize, Deserialize)]
struct Question {
    /// The functions that have run, and the arrays read. The answer covers them and `suite`; the rest explains a change.
    functions: BTreeSet<(ShortId, Check)>,
    suite: (String, Check),
    steps: BTreeSet<(ShortId, Check)>,
    common: Check,
}

/// One build of a program, whose start-up is known.
pub struct Selector {
    pub program: Program,
    start_up: StartUp,
    /// The hash of each section without the `salts`, and with them.
    unsalted: Vec<Hash>,
    hashes: Vec<Hash>,
    /// For each section that steps of the start-up share, a hash of those steps.
    salts: FxHashMap<u32, Hash>,
    /// The sections that have functions, and the watched arrays.
    by_short_id: FxHashMap<ShortId, Vec<u32>>,
    /// The sections whose function makes a case without a parameter.
    factories: Vec<u32>,
    /// What [`Self::steps_of_suite`] has given so far.
    suites: Mutex<FxHashMap<String, Vec<usize>>>,
    /// A hash of the code that every process runs, without the start-up's steps and with them.
    unsalted_common: Hash,
    common: Hash,
    /// The clusters of steps that count for every case.
    common_clusters: FxHashSet<usize>,
    table: Vec<u8>,
}

fn start_of<const LENGTH: usize>(hash: Hash) -> [u8; LENGTH] {
    std::array::from_fn(|position| hash.to_le_bytes()[position])
}

impl Selector {
    /// `record` is of a successful run with [`Program::table_for_a_listing`].
    pub fn new(program: Program, record: &[u8]) -> Result<Self> {
        let Program { sections, names, functions, .. } = &program;
        let listing = Listing::parse(record, &program)?;
        let cycles = hashing::cycles(sections);
        let unsalted = hashing::hash_all(sections, names, &cycles, &FxHashMap::default());
        let start_up = StartUp::of(&program, &listing, &unsalted)?;
        let mut salts = FxHashMap::default();
        for (section, cluster) in &start_up.cluster_of {
            salts.insert(*section, start_up.clusters[cluster]);
        }
        salts.insert(program.registry, sum(start_up.steps.iter().map(|step| step.hash)));
        let hashes = hashing::hash_all(sections, names, &cycles, &salts);

        let mut always_run = start_up.common.clone();
        always_run.extend((0..sections.len() as u32).filter(|section| !sections[*section as usize].is_watched));
        let hash_of_all = |hashes: &[Hash]| sum(always_run.iter().map(|section| hashes[*section as usize]));
        let settings = Hasher::default().hash(program.settings).number(listing.floating_point_mode).finish();
        let unsalted_common = Hasher::default().hash(settings).hash(hash_of_all(&unsalted)).finish();
        let mut common_clusters = start_up.impure_clusters();
        let impure = hash_of_steps(start_up.steps.iter().filter(|step| common_clusters.contains(&step.cluster)));
        let common = Hasher::default().hash(settings).hash(hash_of_all(&hashes)).hash(impure).finish();
        common_clusters.extend(clusters_of(&always_run, &program, &start_up));

        let mut by_short_id: FxHashMap<ShortId, Vec<u32>> = FxHashMap::default();
        let arrays = program.arrays.iter().map(|array| array.section);
        for section in functions.iter().map(|function| function.section).chain(arrays) {
            let namesakes = by_short_id.entry(start_of(sections[section as usize].id)).or_default();
            if namesakes.last() != Some(&section) {
                namesakes.push(section);
            }
        }
        let factories = functions.iter().filter(|function| symbols::creates_a_plain_case(names.text(function.name)));
        let factories = factories.map(|function| function.section).collect();
        let first_names = start_up.steps.iter().map(|step| names.text(functions[step.function as usize].name));
        let table = program.table(first_names.filter(|name| symbols::registers_cases(name)).count(), 0);
        Ok(Self {
            program,
            start_up,
            unsalted,
            hashes,
            salts,
            by_short_id,
            factories,
            suites: Mutex::default(),
            unsalted_common,
            common,
            common_clusters,
            table,
        })
    }

    /// The recorder's table for a run of some cases.
    pub fn table(&self) -> &[u8] {
        &self.table
    }

    /// `record` is of some cases of the `suite`.
    pub fn question(&self, record: &Record, suite: &str) -> String {
        let Self { program, start_up, .. } = self;
        // What the listing has run too is covered by the steps of the start-up.
        let mut ran = program.sections_of(&record.main);
        ran.extend(program.sections_of(&record.start_up).difference(&start_up.before_exit));
        let at_exit = program.sections_of(&record.exit);
        ran.extend(at_exit.difference(&start_up.at_exit));
        // A case may have left a destructor for the end which an initialiser has too.
        ran.extend(program.closure(&ran, &at_exit).intersection(&at_exit));
        ran.extend(record.arrays.iter().map(|array| program.arrays[*array as usize].section));

        let ids = ran.iter().map(|section| start_of(program.sections[*section as usize].id));
        let functions = ids.map(|id| (id, start_of(self.hash_of(id, &self.unsalted)))).collect();
        let question = Question {
            suite: (suite.into(), start_of(self.hash_of_suite(suite, &functions))),
            functions,
            steps: self.steps_for(&ran).map(|step| self.mark_of(step)).collect(),
            common: start_of(self.unsalted_common),
        };
        BASE64.encode(postcard::to_stdvec(&question).expect("it has only sets and bytes"))
    }

    /// `None` if the question is damaged.
    pub fn answer(&self, question: &[u8]) -> Option<Hash> {
        let Question { functions, suite: (suite, _), .. } = Question::parse(question)?;
        let mut hasher = Hasher::default();
        hasher.hash(self.common).hash(self.hash_of_suite(&suite, &functions));
        for (id, _) in functions {
            hasher.hash(self.hash_of(id, &self.hashes));
        }
        Some(hasher.finish())
    }

    /// A hash of what a shared library that is not part of the program is bound to in the program. `None` if `file` is no
    /// library. One that `may_search` can find any export by its name.
    pub fn hash_of_bindings(&self, file: impl std::io::Read + std::io::Seek, may_search: bool) -> Option<Hash> {
        let Program { sections, names, exports, list_of_exports, .. } = &self.program;
        let file = object::ReadCache::new(file);
        let mut hasher = Hasher::default();
        for (text, is_defined) in dynamic_symbols(&file)? {
            let export = names.find(text).and_then(|symbol| Some((symbol, exports.get(&symbol)?)));
            let reference = match export {
                _ if may_search && symbols::searches_the_exports(text) => Reference::content_of(*list_of_exports),
                Some((symbol, definition)) => {
                    let section = &sections[definition.section as usize];
                    // By C++'s rules, one copy of an inline function or of a vtable does what any other does.
                    let is_a_copy = section.is_comdat && !section.is_shared;
                    if is_a_copy && (is_defined || symbols::is_of_the_standard_library(text)) {
                        continue;
                    }
                    definition.reference(symbol, !section.has_a_namesake)
                }
                None => continue,
            };
            let salt_of = |section| self.salts.get(&section).copied().unwrap_or(0);
            hashing::add_reference(hasher.bytes(text), &reference, sections, names, &self.hashes, salt_of);
        }
        Some(hasher.finish())
    }

    /// What has changed since the build that made `question`, each as a sentence.
    pub fn changes_since(&self, question: &[u8]) -> Vec<String> {
        let Some(question) = Question::parse(question) else { return Vec::new() };
        let mut changes = Vec::new();
        let mut ran = FxHashSet::default();
        let mut has_lost_a_function = false;
        for &(id, check) in &question.functions {
            let namesakes = self.by_short_id.get(&id).map_or(&[][..], Vec::as_slice);
            ran.extend(namesakes);
            match namesakes.first() {
                Some(_) if check == start_of(self.hash_of(id, &self.unsalted)) => {}
                Some(section) => {
                    let name = self.program.names.text(self.program.sections[*section as usize].name);
                    let is_an_array = self.program.arrays.iter().any(|array| array.section == *section);
                    let kind = if is_an_array { "array" } else { "function" };
                    changes.push(format!("the {kind} {} changed", symbols::demangled(name)));
                }
                None => has_lost_a_function = true,
            }
        }
        let steps = Vec::from_iter(self.steps_for(&ran));
        for step in steps.iter().filter(|step| !question.steps.contains(&self.mark_of(step))) {
            changes.push(self.describe_change_of(step));
        }
        if changes.is_empty() {
            let has_lost_a_step = BTreeSet::from_iter(steps.iter().map(|step| self.mark_of(step))) != question.steps;
            changes.extend(has_lost_a_function.then(|| "a function that it ran is gone".to_owned()));
            changes.extend(has_lost_a_step.then(|| "an initialiser that it depended on is gone".to_owned()));
            let has_other_suite =
                question.suite.1 != start_of(self.hash_of_suite(&question.suite.0, &question.functions));
            changes.extend(
                has_other_suite.then(|| "an initialiser that registers a case of its suite changed".to_owned()),
            );
            let has_other_common = question.common != start_of(self.unsalted_common);
            changes.extend(has_other_common.then(|| "code that every case runs changed".to_owned()));
        }
        changes.sort_unstable();
        changes.dedup();
        changes
    }

    fn describe_change_of(&self, step: &Step) -> String {
        let Program { sections, names, functions, .. } = &self.program;
        let function = &functions[step.function as usize];
        let name = names.text(function.name);
        if symbols::registers_cases(name) && step.impurity.is_none() {
            return format!("the registration {} changed", symbols::demangled(name));
        }
        let file = names.text(sections[function.section as usize].file);
        let file = file.rsplit_str("/").next().unwrap_or(file).as_bstr();
        match step.impurity {
            Some(symbol) => {
                format!("the impure initialiser in {file} changed: it uses {}", symbols::demangled(names.text(symbol)))
            }
            None => format!("the initialiser in {file} changed"),
        }
    }

    /// A hash of the steps that may register the first case of a suite. GoogleTest fails a case whose fixture is not that
    /// one's, even if it is disabled or filtered out. `functions` have run some cases of the suite.
    fn hash_of_suite(&self, suite: &str, functions: &BTreeSet<(ShortId, Check)>) -> Hash {
        let StartUp { steps, cluster_of, .. } = &self.start_up;
        let positions = self.suites.lock().entry(suite.into()).or_insert_with(|| self.steps_of_suite(suite)).clone();
        let ran = functions.iter().filter_map(|(id, _)| self.by_short_id.get(id)).flatten();
        let own_clusters = FxHashSet::from_iter(ran.filter_map(|section| cluster_of.get(section)));
        // A case that is registered after those cannot be the first.
        let last_own = positions.iter().rposition(|position| own_clusters.contains(&steps[*position].cluster));
        let count = last_own.map_or(positions.len(), |last| last + 1);
        hash_of_steps(positions[..count].iter().map(|position| &steps[*position]))
    }

    /// The positions of the steps whose clusters may register a case of the suite.
    fn steps_of_suite(&self, suite: &str) -> Vec<usize> {
        let Self { program, start_up, .. } = self;
        let mut clusters = FxHashSet::default();
        for factory in &self.factories {
            if symbols::may_be_of_the_suite(program.names.text(program.sections[*factory as usize].name), suite) {
                clusters.extend(start_up.cluster_of.get(factory).copied());
            }
        }
        (0..start_up.steps.len()).filter(|position| clusters.contains(&start_up.steps[*position].cluster)).collect()
    }

    fn hash_of(&self, id: ShortId, hashes: &[Hash]) -> Hash {
        sum(self.by_short_id.get(&id).into_iter().flatten().map(|section| hashes[*section as usize]))
    }

    /// The steps that count for a process which has run these sections.
    fn steps_for(&self, ran: &FxHashSet<u32>) -> impl Iterator<Item = &Step> + use<'_> {
        let clusters = clusters_of(ran, &self.program, &self.start_up);
        let steps = self.start_up.steps.iter();
        steps.filter(move |step| clusters.contains(&step.cluster) || self.common_clusters.contains(&step.cluster))
    }

    fn mark_of(&self, step: &Step) -> (ShortId, Check) {
        let section = self.program.functions[step.function as usize].section;
        (start_of(self.program.sections[section as usize].id), start_of(step.hash))
    }
}

/// A hash of some steps, in their order.
fn hash_of_steps<'a>(steps: impl Iterator<Item = &'a Step>) -> Hash {
    let mut hasher = Hasher::default();
    for step in steps {
        hasher.hash(step.hash);
    }
    hasher.finish()
}

/// The clusters of steps with which the `running` sections share anything.
fn clusters_of(running: &FxHashSet<u32>, program: &Program, start_up: &StartUp) -> FxHashSet<usize> {
    let closure = program.closure(running, &FxHashSet::default());
    program.shared_in(&closure).filter_map(|section| start_up.cluster_of.get(&section).copied()).collect()
}

impl Question {
    fn parse(text: &[u8]) -> Option<Self> {
        postcard::from_bytes(&BASE64.decode(text).ok()?).ok()
    }
}
