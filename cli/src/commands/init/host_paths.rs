//! Chooses the paths of this machine that the BUILD file declares.
//!
//! Configure uses only a few files of a compiler or a library, and the build needs the rest. So a used file brings its
//! whole installation with it, unless that would show actions too much.

use std::collections::BTreeSet;

use forge_engine::{Problem, RealPath};

use super::checkout::Checkout;
use super::privacy::objection_to;
use super::usage::Usage;

/// The top folders that the sandbox makes up. A trial sees in them only what the user has named.
const MADE_UP: [&str; 3] = ["/etc", "/run", "/tmp"];
const NEVER_DECLARED: [&str; 4] = ["/dev", "/forge", "/proc", "/sys"];
/// The folder above one of these is an installation.
const PARTS_OF_AN_INSTALLATION: [&str; 9] =
    ["bin", "include", "lib", "lib32", "lib64", "libexec", "sbin", "share", "shims"];

/// The paths that show a trial all that the user's shell has. `named` are those that the user has pointed to.
pub fn whole_machine(named: &[RealPath]) -> Result<BTreeSet<RealPath>, Problem> {
    let mut paths = BTreeSet::new();
    for entry in fs_err::read_dir("/")? {
        let path = RealPath::from(entry?.path().as_path());
        let is_special = MADE_UP.iter().chain(&NEVER_DECLARED).any(|special| path.under(special).is_some());
        if !is_special && path.as_path().read_dir().is_ok() {
            paths.insert(path);
        }
    }
    for path in named {
        let real = path.as_path().canonicalize().map_or(path.clone(), |real| real.as_path().into());
        for spelling in [path, &real] {
            // The rest of an installation is somewhere in the same entry of the made-up folder.
            let mut ancestors = std::iter::successors(Some(spelling.clone()), RealPath::parent);
            let is_an_entry = |path: &RealPath| path.parent().is_some_and(|top| MADE_UP.contains(&&*top.to_string()));
            paths.extend(ancestors.find(is_an_entry));
        }
    }
    Ok(paths)
}

/// Those of `paths` that may be declared and are not in the system's folders.
pub fn safe_among(paths: &[RealPath], workspace: &RealPath) -> BTreeSet<RealPath> {
    let mut safe = BTreeSet::new();
    for path in paths {
        let Ok(real) = path.as_path().canonicalize() else { continue };
        let real = RealPath::from(real.as_path());
        let is_needless = ["/usr", "/opt"].iter().chain(&NEVER_DECLARED).any(|top| real.under(top).is_some());
        if !is_needless && objection_to(&real, workspace).is_none() {
            safe.insert(path.clone());
        }
    }
    safe
}

/// The paths that give the build all of `usage`, and the targets of the checkout's links.
pub fn to_declare(
    usage: &Usage,
    checkout: &Checkout,
    workspace: &RealPath,
    warnings: &mut BTreeSet<String>,
) -> BTreeSet<RealPath> {
    let may_declare = |path: &RealPath| objection_to(path, workspace).is_none();
    let mut declared = BTreeSet::<RealPath>::new();
    for path in usage.files.iter().chain(&usage.folders) {
        if !usage.is_hidden_from_actions(path) || declared.iter().any(|known| path.under(known).is_some()) {
            continue;
        }
        // A link to a file is judged by that file too, since declaring the one shows the other.
        if let Some(objection) = objection_to(path, workspace).or(objection_behind(path, workspace)) {
            if usage.files.contains(path) || usage.named.contains(path) {
                warnings.insert(format!("the build uses {path}, which is not declared since it {objection}"));
            }
            continue;
        }
        declared.extend(usage.named.iter().rfind(|named| path.under(named).is_some() && may_declare(named)).cloned());
        declared.insert(installation_of(path, may_declare));
    }

    for link in &checkout.links {
        let is_wanted = link.is_in_the_project || usage.trial.footprint.contains_key(&link.path);
        let is_special = NEVER_DECLARED.iter().any(|special| link.target.under(special).is_some());
        if !is_wanted || is_special || !usage.is_hidden_from_actions(&link.target) {
            continue;
        }
        match objection_behind(&link.target, workspace) {
            Some(objection) => {
                let name = link.path.relative_to(&RealPath::sources());
                let target = &link.target;
                warnings
                    .insert(format!("the link {name} leads to {target}, which is not declared since it {objection}"));
            }
            None => _ = declared.insert(link.target.clone()),
        }
    }

    // A path is declared as the build spells it too, so that the links on the way exist.
    for (link, target) in usage.links.iter().filter(|(link, _)| usage.is_hidden_from_actions(link)) {
        let through_the_link = Vec::from_iter(declared.iter().filter_map(|path| Some(link.join(path.under(target)?))));
        let is_shown =
            !usage.is_hidden_from_actions(target) || declared.iter().any(|path| target.under(path).is_some());
        let is_used = usage.files.iter().chain(&usage.folders).any(|path| path.under(target).is_some());
        declared.extend(through_the_link);
        if is_shown && is_used && may_declare(target) {
            declared.insert(link.clone());
        }
    }

    let is_in_another = |path: &RealPath| declared.iter().any(|other| other != path && path.under(other).is_some());
    declared.iter().filter(|path| !is_in_another(path)).cloned().collect()
}

/// The objection to what `path` leads to, after all links.
fn objection_behind(path: &RealPath, workspace: &RealPath) -> Option<&'static str> {
    objection_to(&path.as_path().canonicalize().ok()?.as_path().into(), workspace)
}

/// What to declare for `path`: the installation that it is in, or else as much of that as may be declared.
fn installation_of(path: &RealPath, may_declare: impl Fn(&RealPath) -> bool) -> RealPath {
    let mut child = path.clone();
    for part in std::iter::successors(Some(path.clone()), RealPath::parent) {
        if let Some(installation) = part.parent()
            && PARTS_OF_AN_INSTALLATION.iter().any(|name| part.name() == name)
        {
            let is_a_top_folder = installation.parent().is_none_or(|parent| parent.is_root());
            if !is_a_top_folder && may_declare(&installation) {
                return installation;
            }
            // A shared prefix, such as `~/.local`, has the programs and the data of many unrelated packages.
            let is_mixed = part.name().ends_with(b"bin") || part.name() == "share";
            let candidates = if is_mixed { vec![child] } else { vec![part, child] };
            return candidates.into_iter().find(&may_declare).unwrap_or_else(|| path.clone());
        }
        child = part;
    }
    path.clone()
}
