//! All that an action finds outside `/forge`, and the variables that go with it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use forge_cache::{Entry, Key, Mode, Root, RootId, Store};
use forge_sandbox::temporary::HOME;
use forge_sandbox::{CHANGED_ROOT, Command, Layer, Mount, NETWORK_FILES, PinnedRoot, USER_ID, ViewPath};
use serde::{Deserialize, Serialize};

use super::variables::{self, UNSET};
use super::{NodeId, RealPath};

/// Part of the key under which a finished root is remembered. Raise it when [`Toolchain::finish_root`] changes.
pub const ROOT_VERSION: u32 = 1;

/// The variables of every action, unless the action or its toolchain sets them.
pub(crate) const FIXED_ENVIRONMENT: [(&str, &str); 8] = [
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("HOME", HOME),
    ("TMPDIR", "/tmp"),
    ("USER", "forge"),
    ("LANG", "C.UTF-8"),
    ("TZ", "UTC"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("PYTHONHASHSEED", "0"),
];

/// An action's tools and variables. The default is the plain `host` toolchain.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Toolchain {
    /// A pinned root. Without one, actions see the machine's system folders.
    pub root: Option<RootId>,
    /// Files and folders of the machine that actions see besides the system folders.
    pub host_paths: Vec<RealPath>,
    /// Variables for every action. An action's own variables override them.
    pub environment: BTreeMap<String, String>,
    /// The target of each extra link that is not stored in `root`, by the link's path.
    pub(crate) links: BTreeMap<ViewPath, ViewPath>,
    /// The name of each folder that outlives the action, by its path.
    caches: BTreeMap<ViewPath, String>,
}

/// A toolchain that a node of the graph provides. Each action that uses the toolchain sees that node's layer too.
#[derive(Clone, Default)]
pub struct FutureToolchain {
    pub node: Option<NodeId>,
    value: Arc<OnceLock<Arc<Toolchain>>>,
}

impl FutureToolchain {
    pub fn made_by(self, node: NodeId) -> Self {
        Self { node: Some(node), ..self }
    }

    /// Sets the toolchain. The node that provides it calls this before it ends.
    pub fn provide(&self, toolchain: Toolchain) {
        self.value.get_or_init(|| Arc::new(toolchain));
    }

    /// The toolchain, whose node must be done. With no node, it is the plain `host` toolchain.
    pub fn get(&self) -> Arc<Toolchain> {
        match self.node {
            Some(_) => self.value.get().expect("its users wait for its node").clone(),
            None => Arc::default(),
        }
    }
}

/// Whether the sandbox makes the top folder of `path` anew for each action, so that anything can be put there.
pub(crate) fn is_in_a_fresh_folder(path: &ViewPath) -> bool {
    ["/tmp", "/run", "/forge"].iter().any(|folder| path.under(folder).is_some())
}

impl Toolchain {
    /// Adds what every sandbox needs of a root, and stores it.
    pub fn finish_root(mut root: Root, store: &Store) -> forge_cache::Result<RootId> {
        for mount_point in ["dev", "forge", "proc", "run", "sys", "tmp"] {
            root.remove(mount_point.as_bytes());
            root.insert(mount_point.as_bytes(), Entry::FOLDER);
        }
        add_etc_files(&mut root, store)?;
        add_network_mount_points(&mut root, store)?;
        root.save(store)
    }

    /// The value of the variable `name` for an action that does not set it.
    pub fn variable(&self, name: &str) -> Option<&str> {
        if let Some(value) = self.environment.get(name) {
            return if value == UNSET { None } else { Some(value) };
        }
        FIXED_ENVIRONMENT.iter().find(|(fixed, _)| *fixed == name).map(|(_, value)| *value)
    }

    /// Sets the variable `name`. See [`variables`] for what `value` may hold.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let value = variables::resolve(value, self.variable(name));
        self.environment.insert(name.to_owned(), value.unwrap_or_else(|| UNSET.to_owned()));
    }

    /// This toolchain with the changes that an action made to its root.
    pub fn changed_by(&self, layer: &Layer, store: &Store) -> forge_cache::Result<Self> {
        let Some(base) = self.root else { return Ok(self.clone()) };
        let root = store.remember(&("changed root", ROOT_VERSION, base, layer), || {
            let mut root = Root::load(store, base)?;
            for path in &layer.deleted {
                if let Some(path) = path.under(CHANGED_ROOT) {
                    root.remove(path);
                }
            }
            for (path, entry) in layer.written.iter() {
                if let Some(path) = ViewPath::forge().join(path).under(CHANGED_ROOT) {
                    root.insert(path, entry.clone());
                }
            }
            Self::finish_root(root, store)
        })?;
        Ok(Self { root: Some(root), ..self.clone() })
    }

    /// Makes `path`, which has no link above it, a link to `target`.
    pub fn link(&mut self, path: ViewPath, target: ViewPath, store: &Store) -> forge_cache::Result<()> {
        match self.root {
            // The sandbox covers a fresh folder, so a link that the root had there would not show.
            Some(base) if !is_in_a_fresh_folder(&path) => {
                let root = store.remember(&("root with a link", base, &path, &target), || {
                    let mut root = Root::load(store, base)?;
                    root.insert(path.as_bytes(), Entry::Link(target.as_bytes().into()));
                    root.save(store)
                })?;
                self.root = Some(root);
            }
            _ => {
                self.links.insert(path, target);
            }
        }
        Ok(())
    }

    /// If the variables of a `host` toolchain name a home of which actions see nothing, makes it lead to their own. A
    /// project may then build with the user's path, and still finds a folder there.
    pub fn make_its_home(&mut self, store: &Store) -> forge_cache::Result<()> {
        let Some(home) = self.environment.get("HOME").filter(|home| home.starts_with('/')).map(ViewPath::new) else {
            return Ok(());
        };
        let own = ViewPath::new(HOME);
        let system = ["/dev", "/etc", "/forge", "/opt", "/proc", "/sys", "/usr"].map(ViewPath::new);
        let overlaps = |path: &ViewPath| path.under(&home).is_some() || home.under(path).is_some();
        let is_shown = self.host_paths.iter().chain(&system).chain([&own]).any(overlaps);
        if self.root.is_none() && !is_shown {
            self.link(home, own, store)?;
        }
        Ok(())
    }

    /// Shows the lasting folder `name` at `path`, which has no link above it.
    pub fn cache(&mut self, path: ViewPath, name: &str, store: &Store) -> forge_cache::Result<()> {
        if is_in_a_fresh_folder(&path) {
            self.caches.insert(path, name.to_owned());
            return Ok(());
        }
        // A mount point can be made only in a fresh folder, so `path` becomes a link to one there.
        let mount_point = ViewPath::new("/run/caches").join(&path.as_bytes()[1..]);
        self.caches.insert(mount_point.clone(), name.to_owned());
        self.link(path, mount_point, store)
    }

    pub fn has_caches(&self) -> bool {
        !self.caches.is_empty()
    }

    /// What a recipe key holds of this toolchain. The footprint covers its files, and nothing covers the files in a cache
    /// folder.
    pub(crate) fn key(&self) -> Key {
        let fresh_host_paths: Vec<_> = self.host_paths.iter().filter(|path| is_in_a_fresh_folder(path)).collect();
        let cache_paths: Vec<_> = self.caches.keys().collect();
        Key::of(&(self.root.is_some(), &self.environment, &self.links, cache_paths, fresh_host_paths))
    }

    /// Gives `command` this toolchain's mounts, and its root as a folder if the command `changes_root`.
    pub(crate) fn provide_to(
        &self,
        command: &mut Command,
        changes_root: bool,
        store: &Store,
    ) -> forge_cache::Result<()> {
        if changes_root && let Some(root) = self.root {
            command.root = Some(PinnedRoot { folder: store.root_folder(root)?.as_path().into(), writable: true });
        }
        self.add_mounts(command, store)
    }

    /// Gives `command` all of this toolchain that is not in its root.
    pub fn add_mounts(&self, command: &mut Command, store: &Store) -> forge_cache::Result<()> {
        let bind = |real: &std::path::Path, writable| Mount::Bind { real: real.into(), writable };
        if self.root.is_some() && command.network {
            // The network files come from the machine, because a company's mirror is often signed with a certificate
            // of the company, which only the machine knows.
            for path in NETWORK_FILES.map(ViewPath::new) {
                if path.as_path().is_file() {
                    let mount = bind(path.as_path(), false);
                    command.mounts.push((path, mount));
                }
            }
        }
        for path in &self.host_paths {
            if is_in_a_fresh_folder(path) {
                command.mounts.push((path.clone(), Mount::FromView));
            }
        }
        for (path, name) in &self.caches {
            command.mounts.push((path.clone(), bind(&store.lasting_folder(name)?, true)));
        }
        for (path, target) in &self.links {
            if is_in_a_fresh_folder(path) {
                command.mounts.push((path.clone(), Mount::Link(target.clone())));
            }
        }
        Ok(())
    }
}

/// Replaces the files in `/etc` that describe a machine with those that describe the sandbox.
fn add_etc_files(root: &mut Root, store: &Store) -> forge_cache::Result<()> {
    for name in ["group", "hostname", "hosts", "nsswitch.conf", "passwd"] {
        let path = format!("etc/{name}");
        let mut text = generated_etc_file(name.as_bytes()).into_bytes();
        // An image's own users and groups stay, after the sandbox's.
        if matches!(name, "group" | "passwd")
            && let Some(Entry::File { digest, .. }) = root.follow(path.as_bytes())
        {
            let original = store.read_blob(digest)?;
            for line in original.split_inclusive(|&byte| byte == b'\n') {
                if !has_a_sandbox_id(line) {
                    text.extend_from_slice(line);
                }
            }
        }
        root.insert(path.as_bytes(), store_file(&text, store)?);
    }
    Ok(())
}

/// Whether a line of `/etc/passwd` or `/etc/group` is for an id that the generated file already has.
fn has_a_sandbox_id(line: &[u8]) -> bool {
    let id = line.split(|&byte| byte == b':').nth(2).unwrap_or_default();
    id == b"0" || id == USER_ID.to_string().as_bytes()
}

/// Makes each of [`NETWORK_FILES`] a plain file, so that the machine's own can be mounted over it.
fn add_network_mount_points(root: &mut Root, store: &Store) -> forge_cache::Result<()> {
    for path in NETWORK_FILES.map(str::as_bytes) {
        let is_file = matches!(root.tree().get(&root.place_of(path)), Some(Entry::File { .. }));
        if !is_file {
            let empty_file = store_file(b"", store)?;
            let entry = root.follow(path).cloned().unwrap_or(empty_file);
            root.insert(path, entry);
        }
    }
    Ok(())
}

fn store_file(content: &[u8], store: &Store) -> forge_cache::Result<Entry> {
    Ok(Entry::File { digest: store.add_bytes(content)?, mode: Mode::FILE })
}

/// The content of a file in `/etc` that describes the sandbox, and not the machine.
pub(crate) fn generated_etc_file(name: &[u8]) -> String {
    match name {
        b"group" => format!("root:x:0:\nforge:x:{USER_ID}:\n"),
        b"hostname" => "forge\n".into(),
        b"hosts" => "127.0.0.1 localhost forge\n::1 localhost\n".into(),
        b"nsswitch.conf" => "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        _ => format!("root:x:0:0::/:/bin/sh\nforge:x:{USER_ID}:{USER_ID}::/tmp/home:/bin/sh\n"),
    }
}
