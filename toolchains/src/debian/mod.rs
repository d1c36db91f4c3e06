//! Debian's packages, and those of any apt repository: as a root filesystem, or as sources.

mod alternatives;
mod distribution;
mod install;
mod repository;
mod resolve;
mod signature;

use forge_cache::{Digest, Entry, Root, Tree};

pub(crate) use self::install::{Package, install};
pub(crate) use self::repository::Repository;
use self::resolve::Catalogue;
use crate::archive::{self, Exclude};
use crate::source_tree::{only_folder, within};
use crate::{Fault, FetchContext, File, Result};

/// The suite first, then a rule's `repositories`.
fn repositories(
    context: &FetchContext<'_>,
    suite: &str,
    components: &[String],
    lines: &[String],
) -> Result<Vec<Repository>> {
    let extra = lines.iter().map(|line| Repository::parse(line, &context.folder));
    [Repository::distribution(context.client, suite, components)].into_iter().chain(extra).collect()
}

pub(crate) fn pin_packages(
    context: &FetchContext<'_>,
    suite: &str,
    architecture: &str,
    components: &[String],
    packages: &[String],
    lines: &[String],
) -> Result<Vec<File>> {
    context.observer.note(format!("reading the package lists for {}", context.label));
    let mut catalogue = Catalogue::default();
    for (number, repository) in repositories(context, suite, components, lines)?.iter().enumerate() {
        let release = repository.release(context)?;
        for component in repository.folders() {
            let folder =
                if component.is_empty() { String::new() } else { format!("{component}/binary-{architecture}/") };
            release.read_index(context, &format!("{folder}Packages"), |fields| {
                catalogue.add(&fields, number, architecture)
            })?;
        }
    }
    catalogue.closure(packages, suite)
}

pub(crate) fn root(
    context: &FetchContext<'_>,
    suite: &str,
    files: &[File],
    lines: &[String],
    exclude: &Exclude,
) -> Result<Root> {
    let packages = context.in_parallel(files, |file| {
        context.store.remember(&("package", archive::VERSION, &file.sha256, &exclude.patterns), || {
            Package::read(context.store, &download(context, suite, file, lines)?, file.shown_name(), exclude)
        })
    })?;
    let mut root = Root::default();
    // Debian 13's `base-files` holds these links. Before that, and in Ubuntu, the installer made them.
    for name in ["bin", "lib", "lib64", "sbin"] {
        root.insert(format!("usr/{name}").as_bytes(), Entry::FOLDER);
        root.insert(name.as_bytes(), Entry::Link(format!("usr/{name}").into()));
    }
    install(&mut root, context.store, packages).map(|()| root)
}

fn download(context: &FetchContext<'_>, suite: &str, file: &File, lines: &[String]) -> Result<Digest> {
    let locate = || {
        let repository = match file.repository.and_then(|number| lines.get(number.checked_sub(1)?)) {
            Some(line) => Repository::parse(line, &context.folder)?,
            None => Repository::distribution(context.client, suite, &[])?,
        };
        Ok(repository.requests(&file.path))
    };
    let gone = || {
        let hint = format!("{}; or add a mirror that keeps old files under `[mirrors]`", context.update_hint());
        Fault::Request.error(format!("forge.lock pins {}, which the mirror no longer has", file.shown_name()), hint)
    };
    context.pinned(file, locate).map_err(|error| error.if_missing(gone))
}

/// `version` may be empty, Debian's full one, or upstream's.
pub(crate) fn pin_source(
    context: &FetchContext<'_>,
    suite: &str,
    package: &str,
    version: &str,
    components: &[String],
) -> Result<Vec<File>> {
    let release = Repository::distribution(context.client, suite, &[])?.release(context)?;
    let mut found = Vec::new();
    for component in release.components() {
        release.read_index(context, &format!("{component}/source/Sources"), |fields| {
            let its_version = fields.get("Version").filter(|_| fields.get("Package") == Some(package));
            found.extend(
                its_version.and_then(|text| text.parse::<debversion::Version>().ok()).map(|version| (version, fields)),
            );
        })?;
        if !found.is_empty() {
            break;
        }
    }
    let is_wanted = |known: &debversion::Version| {
        let upstream = known.upstream_version.as_str();
        ["", &known.to_string(), upstream, upstream.split('+').next().unwrap_or_default()].contains(&version)
    };
    let Some((exact, fields)) = found.iter().filter(|(known, _)| is_wanted(known)).max_by_key(|(known, _)| known)
    else {
        let known: Vec<_> = found.iter().map(|(known, _)| known.to_string()).collect();
        let hint = if known.is_empty() {
            "it needs the name of the source package".into()
        } else {
            format!("it has {}", known.join(", "))
        };
        return Err(Fault::Request.error(format!("{suite} has no source package {package} {version}").trim_end(), hint));
    };
    let folder = fields.get("Directory").unwrap_or(".");
    let listed = repository::checksums(fields.get("Checksums-Sha256").unwrap_or_default());
    let upstreams =
        listed.filter(|(name, _)| name.contains(".tar.") && !name.contains(".debian.tar.") && !name.ends_with(".asc"));
    let file = |(name, sha256): (&str, &str)| File {
        name: package.to_owned(),
        version: exact.to_string(),
        repository: None,
        path: format!("{folder}/{name}"),
        sha256: sha256.to_owned(),
    };
    let mut files: Vec<_> = upstreams.map(file).collect();
    if let Some(unknown) = components.iter().find(|name| files.iter().all(|file| component_of(file) != *name)) {
        let known = Vec::from_iter(files.iter().map(component_of).filter(|name| !name.is_empty()));
        return Err(Fault::Request
            .error(format!("{package} {exact} has no component `{unknown}`"), format!("it has {known:?}")));
    }
    files.retain(|file| component_of(file).is_empty() || components.iter().any(|name| name == component_of(file)));
    files.sort_by_key(|file| (component_of(file).to_owned(), file.path.clone()));
    Ok(files)
}

/// `x_1.orig-docs.tar.gz` goes into the folder `docs`.
fn component_of(file: &File) -> &str {
    file.path
        .rsplit_once(".orig-")
        .and_then(|(_, rest)| rest.split_once(".tar."))
        .map_or("", |(component, _)| component)
}

/// Upstream's files as `dpkg-source` lays them out, without Debian's own folder and patches.
pub(crate) fn source_tree(context: &FetchContext<'_>, suite: &str, files: &[File]) -> Result<Tree> {
    let unpack = |file: &File| archive::unpack(context.store, &download(context, suite, file, &[])?, file.shown_name());
    let mut tree = Tree::default();
    for (file, part) in files.iter().zip(context.in_parallel(files, unpack)?) {
        let folder = Some(component_of(file)).filter(|name| !matches!(*name, "" | "." | "..") && !name.contains('/'));
        let prefix = folder.map(|folder| format!("{folder}/")).unwrap_or_default();
        for (path, entry) in within(&part, &only_folder(&part).unwrap_or_default()) {
            tree.insert(&[prefix.as_bytes(), path].concat(), entry.clone());
        }
    }
    Ok(tree)
}
