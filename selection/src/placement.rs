//! Finds the address of each section of some objects, from a link map.
//!
//! A map names a section only by its file and its name. An archive may have several members of one name, and an object
//! several sections of one name, of which the linker has kept only some.

use bstr::ByteSlice;
use object::{LittleEndian as LE, elf};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::link_map::MapEntry;
use crate::linked::Linked;
use crate::object_file::{InputSection, ObjectFile};
use crate::{NotUnderstood, Result};

/// The linker may rewrite so many bytes before a relocation and after its start, as when it makes an access to a
/// thread's variable quicker.
const REWRITTEN_BEFORE: usize = 4;
const REWRITTEN_AFTER: usize = 13;

/// The number of an object, and of a section in it.
type Place = (usize, usize);

/// `objects` all have the file name of the `entries`. Gives the address of each section of each, if it was kept.
pub(crate) fn place(
    objects: &[ObjectFile<'_>],
    entries: &[MapEntry<'_>],
    linked: &Linked<'_>,
) -> Result<Vec<Vec<Option<u64>>>> {
    let mut candidates: FxHashMap<(&[u8], u64), Vec<Place>> = FxHashMap::default();
    for (number, object) in objects.iter().enumerate() {
        for (position, section) in object.sections.iter().enumerate().filter(|(_, section)| section.is_copied()) {
            candidates.entry((section.name, section.size)).or_default().push((number, position));
        }
    }
    let section_at = |(object, section): Place| &objects[object].sections[section];
    let mut addresses = Vec::from_iter(objects.iter().map(|object| vec![None; object.sections.len()]));
    // Each object, and each of its groups, that has a section which is known to be kept.
    let mut kept = FxHashSet::default();
    let mut unclear: FxHashMap<_, Vec<&MapEntry<'_>>> = FxHashMap::default();
    for entry in entries {
        match candidates.get(&(entry.section, entry.size)).map(Vec::as_slice) {
            // It is merged, or not loaded, or the linker's own.
            None => {}
            Some(&[place]) => {
                check_bytes(section_at(place), entry, linked)?;
                addresses[place.0][place.1] = Some(entry.address);
                kept.extend([(place.0, None), (place.0, section_at(place).group)]);
            }
            Some(_) => unclear.entry((entry.section, entry.size)).or_default().push(entry),
        }
    }

    for (name, mut entries) in unclear {
        let mut places = candidates[&name].clone();
        if places.len() > entries.len() {
            places.retain(|place| kept.contains(&(place.0, None)));
            let are_copies = entries.len() == 1 && places.windows(2).all(|pair| pair[0].0 != pair[1].0);
            if !are_copies || places.iter().any(|place| section_at(*place).group.is_none()) {
                places.retain(|place| kept.contains(&(place.0, section_at(*place).group)));
                if places.len() != entries.len() {
                    return Err(unclear_map(entries[0]));
                }
            }
        }
        // Sections that this mixes up have the same bytes, and count as one function.
        entries.sort_by_key(|entry| entry.address);
        for entry in entries {
            let fitting = places.iter().position(|place| check_bytes(section_at(*place), entry, linked).is_ok());
            let (object, section) = places.remove(fitting.ok_or_else(|| unclear_map(entry))?);
            addresses[object][section] = Some(entry.address);
        }
    }
    Ok(addresses)
}

fn unclear_map(entry: &MapEntry<'_>) -> NotUnderstood {
    NotUnderstood(format!("its map does not say which {} of {} it has", entry.section.as_bstr(), entry.file.as_bstr()))
}

/// Fails if the module does not have the section's bytes, as when a command after the link has changed it.
fn check_bytes(section: &InputSection<'_>, entry: &MapEntry<'_>, linked: &Linked<'_>) -> Result<()> {
    if section.kind == elf::SHT_NOBITS {
        return Ok(());
    }
    let mut found = linked.bytes_at(entry.address, entry.size).unwrap_or_default().to_vec();
    if found.len() == section.data.len() {
        for relocation in section.relocations {
            let offset = (relocation.r_offset.get(LE) as usize).min(found.len());
            let rewritten = offset.saturating_sub(REWRITTEN_BEFORE)..(offset + REWRITTEN_AFTER).min(found.len());
            found[rewritten.clone()].copy_from_slice(&section.data[rewritten]);
        }
    }
    if found == section.data {
        return Ok(());
    }
    Err(NotUnderstood(format!("it has other bytes than {} of {}", entry.section.as_bstr(), entry.file.as_bstr())))
}
