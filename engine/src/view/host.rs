//! The `host` toolchain: the machine's system folders, observed like sources.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Key, Result, Root, Signature};
use forge_sandbox::{Error, Kind, ViewPath};
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::{ActionView, ViewEntry, libraries};
use crate::model::{generated_etc_file, is_in_a_fresh_folder};

/// The top folders that a view takes from the machine.
const SYSTEM_FOLDERS: [&str; 8] = ["bin", "lib", "lib32", "lib64", "libx32", "opt", "sbin", "usr"];
/// The top folders that every view has, whatever the machine has there.
const MADE_UP_FOLDERS: [&str; 7] = ["dev", "etc", "forge", "proc", "run", "sys", "tmp"];
/// The files in `/etc` whose text comes from [`generated_etc_file`].
const MADE_UP_IN_ETC: [&str; 5] = ["group", "hostname", "hosts", "nsswitch.conf", "passwd"];

/// The starts of the names in `/etc` that belong to the toolchain. The rest describes the machine or its users.
const TOOLCHAIN_IN_ETC: [&str; 25] = [
    "ImageMagick",
    "OpenCL",
    "alternatives",
    "asciidoc",
    "clang",
    "crypto-policies",
    "debian_version",
    "fonts",
    "ghostscript",
    "groff",
    "java",
    "ld.so.",
    "libibverbs.d",
    "magic",
    "matplotlibrc",
    "mime.types",
    "mpich",
    "openmpi",
    "papersize",
    "protocols",
    "python",
    "services",
    "sgml",
    "texmf",
    "xml",
];
/// The tools' configuration that lies beside files which can hold a login, such as Maven's `settings.xml` or a private
/// key. Only these paths are shown, each with all that is under it.
const PARTS_OF_FOLDERS: [&str; 28] = [
    "/etc/R/Makeconf",
    "/etc/R/Renviron",
    "/etc/R/ldpaths",
    "/etc/ca-certificates/extracted",
    "/etc/dpkg/origins",
    "/etc/dpkg/shlibs.default",
    "/etc/dpkg/shlibs.override",
    "/etc/maven/logging",
    "/etc/maven/m2.conf",
    "/etc/perl/XML",
    "/etc/perl/sitecustomize.pl",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/openssl.cnf",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/var/lib/dpkg/arch",
    "/var/lib/dpkg/diversions",
    "/var/lib/dpkg/info",
    "/var/lib/dpkg/status",
    "/var/lib/dpkg/triggers",
    "/var/lib/dpkg/updates",
    "/var/lib/ghostscript",
    "/var/lib/sgml-base",
    "/var/lib/texmf",
    "/var/lib/xml-core",
];
/// A file that a tool cannot start without, and whose real text may hold a login, with the text that stands in for it.
const STAND_INS: [(&str, &str); 1] = [("/etc/maven/settings.xml", "<settings/>\n")];
const JAVAS_LOGINS: &str = "jmxremote.password";
/// In bytes. Serving a smaller file takes no longer than mounting it.
const MIN_LARGE_TOOL_SIZE: u64 = 256 << 10;

fn is_among(names: &[&str], name: &[u8]) -> bool {
    names.iter().any(|known| known.as_bytes() == name)
}

/// Whether `path` is the root, or one of the top folders that every view has.
fn is_made_up_folder(path: &ViewPath) -> bool {
    path.is_root() || is_among(&MADE_UP_FOLDERS, &path.as_bytes()[1..])
}

fn is_toolchain_in_etc(name: &[u8]) -> bool {
    // Build systems tell distributions apart by their `-release` files.
    name.ends_with(b"-release") || TOOLCHAIN_IN_ETC.iter().any(|start| name.starts_with_str(start))
}

/// Whether the view shows only some of what is in `folder`: see [`PARTS_OF_FOLDERS`].
fn is_above_a_part(folder: &ViewPath) -> bool {
    let rest_of = |part: &'static str| part.as_bytes().strip_prefix(folder.as_bytes());
    PARTS_OF_FOLDERS.iter().any(|part| rest_of(part).is_some_and(|rest| rest.starts_with(b"/")))
}

impl ActionView {
    pub(super) fn find_on_host(&self, path: &ViewPath) -> Result<Option<ViewEntry>> {
        if let Some(target) = self.toolchain.links.get(path) {
            return Ok(Some(ViewEntry::Link(target.as_bytes().into())));
        }
        let found = if self.is_under_host_paths(path) && !self.is_private(path) {
            self.generation.disk.stat(path)?.map(ViewEntry::from)
        } else {
            self.find_in_system(path)?
        };
        // The folders above the toolchain's extra paths and links exist, even if nothing else in them is shown.
        if found.is_none() && self.names_added_to(path).next().is_some() {
            return Ok(Some(ViewEntry::FOLDER));
        }
        Ok(found)
    }

    /// Whether `path` is at or under one of the toolchain's extra paths.
    fn is_under_host_paths(&self, path: &ViewPath) -> bool {
        self.toolchain.host_paths.iter().any(|shown| path.under(shown).is_some())
    }

    /// The names in `folder` that lead to the toolchain's extra paths and links.
    fn names_added_to(&self, folder: &ViewPath) -> impl Iterator<Item = BString> {
        let added = self.toolchain.host_paths.iter().chain(self.toolchain.links.keys());
        added.filter_map(move |path| {
            let relative = path.under(folder)?;
            let first_name = relative.split_str("/").find(|name| !name.is_empty())?;
            Some(BString::from(first_name))
        })
    }

    /// What the plain `host` toolchain has at `path`, without extra paths and links.
    fn find_in_system(&self, path: &ViewPath) -> Result<Option<ViewEntry>> {
        let disk = &self.generation.disk;
        let mut names = path.as_bytes()[1..].split_str("/");
        let top = names.next().unwrap_or_default();
        let is_shown = match (top, names.next()) {
            (_, None) if is_made_up_folder(path) => return Ok(Some(ViewEntry::FOLDER)),
            (b"etc", Some(name)) if is_among(&MADE_UP_IN_ETC, name) => {
                let is_below_the_file = names.next().is_some();
                if is_below_the_file {
                    return Ok(None);
                }
                return Ok(Some(ViewEntry::text(generated_etc_file(name))));
            }
            // `resolv.conf` is usually a link into /run, which is not in the view, so the link is resolved here.
            (b"etc", Some(b"resolv.conf")) if self.network => return Ok(disk.resolve(path)?.map(ViewEntry::from)),
            (b"etc", Some(name)) if is_toolchain_in_etc(name) => true,
            (b"etc" | b"var", _) => return self.find_among_parts(path),
            _ => is_among(&SYSTEM_FOLDERS, top),
        };
        if !is_shown || self.is_private(path) {
            return Ok(None);
        }
        Ok(disk.stat(path)?.map(ViewEntry::from))
    }

    fn find_among_parts(&self, path: &ViewPath) -> Result<Option<ViewEntry>> {
        let disk = &self.generation.disk;
        if let Some((_, text)) = STAND_INS.iter().find(|(file, _)| file.as_bytes() == path.as_bytes()) {
            return Ok(disk.stat(path)?.map(|_| ViewEntry::text(text)));
        }
        let is_shown = is_above_a_part(path) || PARTS_OF_FOLDERS.iter().any(|part| path.under(part).is_some());
        if !is_shown || self.is_private(path) {
            return Ok(None);
        }
        Ok(disk.stat(path)?.map(ViewEntry::from))
    }

    pub(super) fn list_on_host(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        let is_from_disk = if self.is_under_host_paths(folder) {
            !self.is_private(folder)
        } else {
            !is_made_up_folder(folder) && !is_above_a_part(folder) && self.find_in_system(folder)?.is_some()
        };
        let mut listing = BTreeMap::new();
        // The names that the folder may have, and that `find_on_host` must confirm.
        let mut candidates: Vec<BString> = self.names_added_to(folder).collect();
        if is_from_disk {
            for (name, kind) in self.list_on_disk(folder)? {
                if !self.is_private(&folder.join(&name)) {
                    listing.insert(name, kind);
                }
            }
        } else if folder.is_root() {
            candidates.push("var".into());
            candidates.extend(SYSTEM_FOLDERS.map(BString::from));
            candidates.extend(MADE_UP_FOLDERS.map(BString::from));
        } else if folder.as_bytes() == b"/etc" || is_above_a_part(folder) {
            candidates.extend(self.list_on_disk(folder)?.into_iter().map(|(name, _)| name));
            candidates.extend(MADE_UP_IN_ETC.map(BString::from));
        }
        for name in candidates {
            if let Some(found) = self.find_on_host(&folder.join(&name))? {
                listing.insert(name, found.kind());
            }
        }
        Ok(listing.into_iter().collect())
    }

    fn list_on_disk(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        let disk = &self.generation.disk;
        match disk.stat(folder)? {
            Some(seen) => Ok(disk.list(&seen)?.to_vec()),
            None => Ok(Vec::new()),
        }
    }

    /// See [`forge_sandbox::Command::large_tools`].
    pub(crate) fn is_large_tool(&self, path: &ViewPath) -> bool {
        if self.toolchain.root.is_some() || is_in_a_fresh_folder(path) {
            return false;
        }
        let Ok(Some(ViewEntry::Disk(file))) = self.find_on_host(path) else { return false };
        file.path == *path
            && file.signature.size >= MIN_LARGE_TOOL_SIZE
            && (file.signature.is_executable() || libraries::is_library_name(path.name()))
            && self.resolve(path).is_ok_and(|resolved| resolved.as_ref() == Some(path))
    }

    /// A file in the cache that is just what the view shows at `path`, if that is a large tool. The machine's own file has
    /// another time. The copy is the only file of a root, since the cache keeps those whole and collects them.
    pub(crate) fn copy_of_large_tool(&self, path: &ViewPath) -> std::result::Result<Option<ViewPath>, Error> {
        let store = &self.world.store;
        let Some(ViewEntry::Disk(file)) = self.find_on_host(path)?.filter(|_| self.is_large_tool(path)) else {
            return Ok(None);
        };
        let mut copies = self.generation.tool_copies.lock();
        if let Some(copy) = copies.get(path) {
            return Ok(Some(copy.clone()));
        }
        if statvfs(store.directory()).map_err(std::io::Error::from)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
            return Ok(None);
        }
        let mode = self.mode_of(&file);
        let root = store.remember(&("a large tool", self.generation.disk.digest(&file)?, mode), || {
            let mut root = Root::default();
            root.insert(b"tool", Entry::File { digest: self.add_to_store(&file)?, mode });
            Ok::<_, Error>(root.save(store)?)
        })?;
        let copy = ViewPath::from(store.root_folder(root)?.as_path()).join("tool");
        copies.insert(path.clone(), copy.clone());
        Ok(Some(copy))
    }

    /// A hash of what `stat` says of everything at and under `path`, or `None` if the view cannot lend that path to an
    /// unobserved command. The content is not hashed, because reading it all would take minutes.
    pub(super) fn hash_unobserved_tree(&self, path: &ViewPath) -> Result<Option<Key>> {
        if !self.can_lend(path)? {
            return Ok(None);
        }
        // A snapshot does not hold the files of the tree, so it would miss a change to one.
        self.world.forbid_replay();
        let hash = self.generation.lent_trees.lock().entry(path.clone()).or_default().clone();
        Ok(Some(*hash.get_or_init(|| hash_signatures(path))))
    }

    /// Whether the view has just what the machine has at and under `path`, which must exist and be no link.
    fn can_lend(&self, path: &ViewPath) -> Result<bool> {
        let is_shown = if self.is_under_host_paths(path) {
            !self.is_private(path)
        } else if is_made_up_folder(path) || is_above_a_part(path) {
            false
        } else {
            match self.find_in_system(path)? {
                Some(ViewEntry::Disk(seen)) => seen.path == *path,
                Some(ViewEntry::Folder(_)) => true,
                _ => false,
            }
        };
        let private_folders = [&self.world.workspace.root, &self.world.cache_directory];
        let mut differences = private_folders.into_iter().chain(self.toolchain.links.keys());
        if !is_shown || differences.any(|difference| difference.under(path).is_some()) {
            return Ok(false);
        }
        let disk = &self.generation.disk;
        let has_logins =
            path.under("/etc").is_some() && disk.resolve(&path.join("management").join(JAVAS_LOGINS))?.is_some();
        Ok(!has_logins && disk.stat(path)?.is_some_and(|seen| seen.link.is_none()))
    }

    /// A checkout or a cache under `/opt` or `/usr` is no part of the toolchain, and neither is Java's file of logins.
    fn is_private(&self, path: &ViewPath) -> bool {
        path.name() == JAVAS_LOGINS
            || path.under(&self.world.workspace.root).is_some()
            || path.under(&self.world.cache_directory).is_some()
    }
}

fn hash_signatures(top: &ViewPath) -> Key {
    let mut signatures = Vec::new();
    for entry in walkdir::WalkDir::new(top.as_path()).into_iter().flatten() {
        if let Ok(metadata) = entry.metadata() {
            signatures.push(Signature::of(&metadata));
        }
    }
    Key::of(&signatures)
}
