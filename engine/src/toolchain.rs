//! All that an action finds outside `/forge`, and the variables that go with it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use forge_cache::{Entry, Key, Root, RootId, Store};
use forge_sandbox::{CHANGED_ROOT, Command, Furnishing, Layer, NETWORK_FILES, PinnedRoot, USER_ID, ViewPath};
use serde::{Deserialize, Serialize};

use crate::execute::FIXED_ENVIRONMENT;
use crate::view::made_up_in_etc;
use crate::{NodeId, RealPath};

/// Raise it when [`Toolchain::finish_root`] changes.
pub const ROOT_VERSION: u32 = 1;

/// The default is the plain `host` toolchain.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Toolchain {
    /// A pinned root, which is mounted and not observed. Without one, the machine's system folders are observed.
    pub root: Option<RootId>,
    /// More of the machine's files and folders.
    pub host_paths: Vec<RealPath>,
    /// Laid under each action's own variables.
    pub environment: BTreeMap<String, String>,
    pub(crate) links: BTreeMap<ViewPath, ViewPath>,
    /// The name of each folder that outlives the action, by its path.
    caches: BTreeMap<ViewPath, String>,
}

/// A toolchain that a node of the graph provides. Each action that uses it sees that node, and so its layer too.
#[derive(Clone, Default)]
pub struct FutureToolchain {
    pub node: Option<NodeId>,
    value: Arc<OnceLock<Arc<Toolchain>>>,
}

impl FutureToolchain {
    pub fn made_by(self, node: NodeId) -> Self {
        Self { node: Some(node), ..self }
    }

    /// Its node calls this before it ends.
    pub fn provide(&self, toolchain: Toolchain) {
        self.value.get_or_init(|| Arc::new(toolchain));
    }

    pub fn get(&self) -> Arc<Toolchain> {
        match self.node {
            Some(_) => self.value.get().expect("its users wait for its node").clone(),
            None => Arc::default(),
        }
    }
}

/// Whether the sandbox makes this place anew for each action, so that anything can be put there.
pub(crate) fn is_fresh(path: &ViewPath) -> bool {
    ["/tmp", "/run", "/forge"].iter().any(|folder| path.under(folder).is_some())
}

impl Toolchain {
    /// Adds what every sandbox needs of a root, and stores it.
    pub fn finish_root(mut root: Root, store: &Store) -> forge_cache::Result<RootId> {
        for mount_point in ["dev", "forge", "proc", "run", "sys", "tmp"] {
            root.remove(mount_point.as_bytes());
            root.insert(mount_point.as_bytes(), Entry::Folder);
        }
        let file = |text: &[u8]| store.add_bytes(text).map(|digest| Entry::File { digest, executable: false });
        for name in ["group", "hostname", "hosts", "nsswitch.conf", "passwd"] {
            let (path, mut text) = (format!("etc/{name}"), made_up_in_etc(name.as_bytes()).into_bytes());
            // An image's own users stay, behind ours.
            if let (Some(Entry::File { digest, .. }), "group" | "passwd") = (root.follow(path.as_bytes()), name) {
                let is_ours = |line: &[u8]| {
                    let id = line.split(|&byte| byte == b':').nth(2).unwrap_or_default();
                    id == b"0" || id == USER_ID.to_string().as_bytes()
                };
                let own = store.read_blob(digest)?;
                text.extend(own.split_inclusive(|&byte| byte == b'\n').filter(|line| !is_ours(line)).flatten());
            }
            root.insert(path.as_bytes(), file(&text)?);
        }
        for path in NETWORK_FILES.map(str::as_bytes) {
            if !matches!(root.tree().get(&root.place_of(path)), Some(Entry::File { .. })) {
                root.insert(path, root.follow(path).cloned().unwrap_or(file(b"")?));
            }
        }
        root.save(store)
    }

    /// What an action that does not set it finds.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let fixed = FIXED_ENVIRONMENT.iter().find(|(fixed, _)| *fixed == name).map(|(_, value)| *value);
        self.environment.get(name).map(String::as_str).or(fixed)
    }

    /// In `value`, `$NAME` and `${NAME}` stand for what that same variable was, if they are one part of a `:` list.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let before = self.variable(name);
        let is_itself = |part: &str| part == format!("${name}") || part == format!("${{{name}}}");
        let parts: Vec<_> =
            value.split(':').filter_map(|part| if is_itself(part) { before } else { Some(part) }).collect();
        self.environment.insert(name.to_owned(), parts.join(":"));
    }

    /// This toolchain with the changes that an action made to its root.
    pub fn changed_by(&self, layer: &Layer, store: &Store) -> forge_cache::Result<Self> {
        let Some(base) = self.root else { return Ok(self.clone()) };
        let root = store.remember(&("changed root", ROOT_VERSION, base, layer), || {
            let mut root = Root::load(store, base)?;
            layer.deleted.iter().filter_map(|path| path.under(CHANGED_ROOT)).for_each(|path| root.remove(path));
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
        let Some(base) = self.root.filter(|_| !is_fresh(&path)) else {
            self.links.insert(path, target);
            return Ok(());
        };
        self.root = Some(store.remember(&("root with a link", base, &path, &target), || {
            let mut root = Root::load(store, base)?;
            root.insert(path.as_bytes(), Entry::Link(target.as_bytes().into()));
            root.save(store)
        })?);
        Ok(())
    }

    /// Shows the lasting folder `name` at `path`, which has no link above it.
    pub fn cache(&mut self, path: ViewPath, name: &str, store: &Store) -> forge_cache::Result<()> {
        let at = if is_fresh(&path) { path.clone() } else { ViewPath::new("/run/caches").join(&path.as_bytes()[1..]) };
        self.caches.insert(at.clone(), name.to_owned());
        if at == path { Ok(()) } else { self.link(path, at, store) }
    }

    /// What a recipe key holds of it. The footprint covers the host's files, and nothing covers a cache's.
    pub(crate) fn key(&self) -> Key {
        let fresh_host_paths: Vec<_> = self.host_paths.iter().filter(|path| is_fresh(path)).collect();
        Key::of(&(self.root, &self.environment, &self.links, Vec::from_iter(self.caches.keys()), fresh_host_paths))
    }

    pub(crate) fn equip(&self, command: &mut Command, changes_root: bool, store: &Store) -> forge_cache::Result<()> {
        let folder = self.root.map(|root| store.root_folder(root)).transpose()?;
        command.root = folder.map(|folder| PinnedRoot { folder: folder.as_path().into(), writable: changes_root });
        self.furnish(command, store)
    }

    /// Adds all that is not in its root.
    pub(crate) fn furnish(&self, command: &mut Command, store: &Store) -> forge_cache::Result<()> {
        let bind = |real: &std::path::Path, writable| Furnishing::Bind { real: real.into(), writable };
        if self.root.is_some() {
            // A company's mirror is often signed by the company, which only the machine knows.
            for path in NETWORK_FILES.map(ViewPath::new).into_iter().filter(|_| command.network) {
                command
                    .furnishings
                    .extend(path.as_path().is_file().then(|| (path.clone(), bind(path.as_path(), false))));
            }
        }
        let shown = self.host_paths.iter().filter(|path| is_fresh(path));
        command.furnishings.extend(shown.map(|path| (path.clone(), Furnishing::FromView)));
        for (path, name) in &self.caches {
            command.furnishings.push((path.clone(), bind(&store.lasting_folder(name)?, true)));
        }
        let links = self.links.iter().filter(|(path, _)| is_fresh(path));
        command.furnishings.extend(links.map(|(path, target)| (path.clone(), Furnishing::Link(target.clone()))));
        Ok(())
    }
}
