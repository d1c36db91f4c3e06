//! Puts `.deb` files into a root without running any of their scripts, so that every machine gets the same bytes.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use deb822_fast::{Deb822, Paragraph};
use forge_cache::{Digest, Entry, Mode, References, Root, Store, Whole};
use serde::{Deserialize, Serialize};

use super::alternatives;
use crate::archive::{self, Content, Exclude, Member};
use crate::merge::merge;
use crate::{Fault, Result};

const STATUS: &[u8] = b"var/lib/dpkg/status";

#[derive(Serialize, Deserialize)]
pub(crate) struct Package {
    file_name: String,
    control: Vec<Member>,
    data: Vec<Member>,
}

impl Whole for Package {
    fn refer(&self, store: &Store, references: &mut References) -> forge_cache::Result<()> {
        self.control.refer(store, references).and_then(|()| self.data.refer(store, references))
    }
}

fn not_a_package(name: &str, why: impl std::fmt::Display) -> crate::Error {
    Fault::Content.error(format!("{name} is no Debian package: {why}"), "`dpkg-deb --info` of it should work")
}

impl Package {
    /// The format is that of deb(5).
    pub fn read(store: &Store, blob: &Digest, name: &str, exclude: &Exclude) -> Result<Self> {
        let (mut parts, mut control, mut data) = (ar::Archive::new(store.open_blob(blob)?), None, None);
        while let Some(part) = parts.next_entry() {
            let part = part.map_err(|error| not_a_package(name, error))?;
            let (members, exclude) = match part.header().identifier() {
                kind if kind.starts_with(b"control.tar") => (&mut control, &Exclude::default()),
                kind if kind.starts_with(b"data.tar") => (&mut data, exclude),
                _ => continue,
            };
            // Each part has the limits of an archive to itself.
            if members.is_some() {
                return Err(not_a_package(name, "a part comes twice"));
            }
            *members = Some(archive::tar_members(store, part, name, exclude)?);
        }
        let (control, data) = control.zip(data).ok_or_else(|| not_a_package(name, "a part is missing"))?;
        Ok(Self { file_name: name.to_owned(), control, data })
    }

    fn control_file(&self, name: &str) -> Option<&Entry> {
        self.control.iter().find_map(|member| match &member.content {
            Content::Own(entry) if member.path == name => Some(entry),
            _ => None,
        })
    }
}

fn text_of(entry: Option<&Entry>, store: &Store) -> Result<String> {
    let Some(Entry::File { digest, .. }) = entry else { return Ok(String::new()) };
    Ok(String::from_utf8_lossy(&store.read_blob(digest)?).into_owned())
}

/// Also tells dpkg's database, which `dpkg-shlibdeps` and so CPack read. A package replaces its earlier version.
pub(crate) fn install(root: &mut Root, store: &Store, packages: Vec<Package>) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let file = |bytes: &[u8]| store.add_bytes(bytes).map(|digest| Entry::File { digest, mode: Mode::FILE });
    let name_of = |fields: &Paragraph| match (fields.get("Package").unwrap_or_default(), fields.get("Multi-Arch")) {
        (name, Some("same")) => format!("{name}:{}", fields.get("Architecture").unwrap_or_default()),
        (name, _) => name.to_owned(),
    };
    let installed = text_of(root.follow(STATUS), store)?
        .parse::<Deb822>()
        .map_err(|error| archive::damaged("dpkg's status", error))?;
    let mut installed: BTreeMap<_, _> = installed.into_iter().map(|fields| (name_of(&fields), fields)).collect();
    let mut scripts = Vec::new();
    for package in packages {
        let fields = text_of(package.control_file("control"), store)?.parse::<Paragraph>();
        let mut fields = fields.map_err(|error| not_a_package(&package.file_name, error))?;
        let name = name_of(&fields);
        let record = |ending: &str| format!("var/lib/dpkg/info/{name}.{ending}").into_bytes();
        for old in text_of(root.follow(&record("list")), store)?.lines().map(str::as_bytes) {
            if root.follow(old) != Some(&Entry::FOLDER) {
                root.remove(old);
            }
        }
        let list = bstr::concat(package.data.iter().flat_map(|member| [b"/", member.path.as_bytes(), b"\n"]));
        root.insert(&record("list"), file(&[b"/.\n", list.as_slice()].concat())?);
        for ending in ["shlibs", "symbols"] {
            package.control_file(ending).into_iter().for_each(|entry| root.insert(&record(ending), entry.clone()));
        }
        scripts.push(text_of(package.control_file("postinst"), store)?);
        merge(root, &package.file_name, package.data)?;
        fields.set("Status", "install ok installed");
        installed.insert(name, fields);
    }
    let status: String = installed.values().map(|fields| format!("{fields}\n")).collect();
    root.insert(STATUS, file(status.as_bytes())?);
    root.insert(b"var/lib/dpkg/info/format", file(b"1\n")?);
    alternatives::make_links(root, &scripts);
    Ok(())
}
