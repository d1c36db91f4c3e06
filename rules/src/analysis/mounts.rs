//! The attributes `mounts` and `caches`, which add to the toolchain of one target's actions.

use forge_cache::Entry;
use forge_engine::{
    Dependency, Expanded, FutureToolchain, Graph, GraphContext, Layer, Location, Problem, Sources, ViewPath, Work,
};

use super::artifact::{Artifact, gather_loose};
use super::sccache;
use crate::Label;
use crate::loading::{AttributeValue, Reference, Target};

/// Layers lie under `/forge`, so a mount elsewhere is a link into this.
const MOUNTED_ELSEWHERE: &str = "/forge/mounts";

/// The files and the persistent cache folders that one target mounts into its actions.
#[derive(Clone)]
pub(super) struct Mounts {
    label: Label,
    location: Location,
    mounts: Vec<(ViewPath, Vec<Artifact>)>,
    caches: Vec<(ViewPath, String)>,
}

impl Mounts {
    pub fn of(target: &Target, files_of: impl Fn(&Reference) -> Vec<Artifact>) -> Result<Self, Problem> {
        let (mut mounts, mut caches, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        let wrong = |attribute, problem: Problem| problem.about(&target.label).at(&target.location_of(attribute));
        for (path, value) in target.entries("mounts") {
            if let AttributeValue::Label(reference) = value {
                mounts.push((
                    claim_mount_point(path, &mut taken).map_err(|it| wrong("mounts", it))?,
                    files_of(reference),
                ));
            }
        }
        for (name, value) in target.entries("caches") {
            let is_a_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
            if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_a_name) || name.len() > 200 {
                let problem = Problem::input(format!("`{name}` cannot be the name of a cache"));
                return Err(wrong("caches", problem.hint("write {\"kernels\": \"~/.cache/miopen\"}")));
            } else if let AttributeValue::Text(path) = value {
                caches.push((claim_mount_point(path, &mut taken).map_err(|it| wrong("caches", it))?, name.clone()));
            }
        }
        if target.has_flag("sccache") {
            caches.push((ViewPath::new(sccache::CACHE_FOLDER), sccache::CACHE_NAME.into()));
        }
        Ok(Self { label: target.label.clone(), location: target.location(), mounts, caches })
    }

    pub fn added_to(&self, base: FutureToolchain, graph: &mut Graph) -> FutureToolchain {
        if self.mounts.is_empty() && self.caches.is_empty() {
            return base;
        }
        let (future, this, base_node) = (FutureToolchain::default(), self.clone(), base.node);
        let to_provide = future.clone();
        let apply = Work::expand(move |context, _| {
            let layer =
                this.apply(context, &base, &to_provide).map_err(|it| it.about(&this.label).at(&this.location))?;
            Ok(Expanded::Layer { name: this.label.to_string(), layer })
        });
        let producers = self.mounts.iter().flat_map(|(_, files)| files).filter_map(Artifact::node);
        let node = graph.add_with(apply, Dependency::OrderOnly, producers);
        base_node.into_iter().for_each(|base| graph.depend(node, Dependency::Input, base));
        future.made_by(node)
    }

    fn apply(
        &self,
        context: &GraphContext<'_>,
        base: &FutureToolchain,
        result: &FutureToolchain,
    ) -> Result<Layer, Problem> {
        let (mut toolchain, mut layer, store) = ((*base.get()).clone(), Layer::default(), &context.world.store);
        let view = context.view_after(base.node, Sources::Only(Default::default())).in_toolchain(base);
        for (path, files) in &self.mounts {
            let mut at = view.place_of(path)?;
            if at.under_forge().is_none() {
                let real = ViewPath::new(MOUNTED_ELSEWHERE).join(&at.as_bytes()[1..]);
                toolchain.link(std::mem::replace(&mut at, real.clone()), real, store)?;
            }
            mount(context, files, &at, &mut layer)?;
        }
        for (path, name) in &self.caches {
            toolchain.cache(view.place_of(path)?, name, store)?;
        }
        result.provide(toolchain);
        Ok(layer)
    }
}

/// One file or folder appears as `at` itself, and several appear in it.
fn mount(context: &GraphContext<'_>, files: &[Artifact], at: &ViewPath, layer: &mut Layer) -> Result<(), Problem> {
    let is_one_file = matches!(files, [only] if only.is_file(context)?);
    layer.insert(at, Entry::FOLDER);
    for (path, entry) in gather_loose(files, context)?.iter() {
        layer.insert(&if is_one_file { at.clone() } else { at.join(path) }, entry.clone());
    }
    Ok(())
}

fn claim_mount_point(text: &str, taken: &mut Vec<ViewPath>) -> Result<ViewPath, Problem> {
    let in_home = ["~/", "$HOME/"].iter().find_map(|home| text.strip_prefix(home));
    let path = in_home.map_or_else(|| ViewPath::new(text), |rest| ViewPath::new("/tmp/home").join(rest));
    let is_needed = ["/tmp/home", "/run", "/usr", "/etc", "/forge/src", "/forge/build", "/forge/out"]
        .iter()
        .any(|needed| ViewPath::new(needed).under(&path).is_some());
    let is_special = ["/dev", "/proc", "/sys"].iter().any(|special| path.under(special).is_some());
    if (in_home.is_none() && !text.starts_with('/')) || text.contains('\0') || is_needed || is_special {
        return Err(Problem::input(format!("nothing can be put at `{text}`"))
            .hint("choose an absolute path of its own, such as /forge/build/config.cmake, /opt/data or ~/.cache/x"));
    }
    if let Some(other) = taken.iter().find(|other| path.under(other).or(other.under(&path)).is_some()) {
        return Err(Problem::input(format!("{path} overlaps {other}")).hint("give each a place of its own"));
    }
    taken.push(path.clone());
    Ok(path)
}
