//! Who holds which card, across all the forge processes of a machine.
//!
//! Format 1: in one folder, each card has an empty file `NAME.1.lease`, and holding a share of the card is holding
//! locks on that share of its first 240 bytes. The kernel drops them however their process ends. They are taken under
//! a lock on the folder, so that two processes never each get half of what they need.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// How many lockable bytes stand for one card. With 240, halves, thirds, fifths, eighths, tenths and sixteenths all
/// come out even.
const SLOTS: i64 = 240;

/// The folder that holds the lease files and the quarantine marks of all cards.
pub(super) struct Ledger(pub PathBuf);

/// A card that may be leased.
pub(super) struct Offer<'a> {
    pub name: &'a str,
    /// The cards of one lease all have the same.
    pub identity: &'a str,
}

impl Ledger {
    /// Opens or creates a file in the folder, with permissions that let every user's forge share it.
    pub fn open(&self, name: &str) -> io::Result<File> {
        if !self.0.is_dir() {
            fs_err::create_dir_all(&self.0)?;
            std::fs::set_permissions(&self.0, Permissions::from_mode(0o777)).ok();
        }
        let mut options = File::options();
        options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW);
        let file: File = fs_err::OpenOptions::from_options(options).open(self.0.join(name))?.into();
        file.set_permissions(Permissions::from_mode(0o666)).ok();
        Ok(file)
    }

    /// Takes `share` of each of `count` identical cards, or nothing. Returns each card's position in `offers`, with the
    /// file that holds its locks. The emptiest cards go first, so that shards spread over all cards before they share
    /// one.
    pub fn take(&self, offers: &[Offer<'_>], count: usize, share: f64) -> io::Result<Vec<(usize, File)>> {
        let files =
            offers.iter().map(|offer| self.open(&format!("{}.1.lease", offer.name))).collect::<io::Result<Vec<_>>>()?;
        let folder = File::open(&self.0)?;
        folder.lock()?;
        // The tolerance keeps 0.1 * 240 from becoming 25.
        let wanted = ((share * SLOTS as f64 - 1e-6).ceil() as usize).max(1);
        let mut with_room = Vec::new();
        for (position, file) in files.into_iter().enumerate() {
            let free = free_slots(&file)?;
            if free.len() >= wanted {
                with_room.push((position, file, free));
            }
        }
        with_room.sort_by_key(|(_, _, free)| std::cmp::Reverse(free.len()));
        let identities: Vec<_> = with_room.iter().map(|(position, ..)| offers[*position].identity).collect();
        let has_enough = |identity: &&str| identities.iter().filter(|other| *other == identity).count() >= count;
        let Some(identity) = identities.iter().copied().find(has_enough) else { return Ok(Vec::new()) };
        let mut taken = Vec::new();
        for (position, file, free) in with_room {
            if offers[position].identity == identity && taken.len() < count {
                for &slot in &free[..wanted] {
                    fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_on(slot)))?;
                }
                taken.push((position, file));
            }
        }
        Ok(taken)
    }
}

fn lock_on(slot: i64) -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: slot, l_len: 1, l_pid: 0 }
}

fn free_slots(file: &File) -> io::Result<Vec<i64>> {
    let mut free = Vec::new();
    let mut slot = 0;
    while slot < SLOTS {
        let mut holder = lock_on(slot);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut holder))?;
        if i32::from(holder.l_type) == libc::F_UNLCK {
            free.push(slot);
        }
        slot = (slot + 1).max(holder.l_start + holder.l_len);
    }
    Ok(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_to_one_card_however_they_were_freed() {
        let folder = tempfile::tempdir().unwrap();
        let take = |share| Ledger(folder.path().into()).take(&[Offer { name: "a", identity: "x" }], 1, share).unwrap();
        let mut tenths: Vec<_> = (0..10).map(|_| take(0.1)).collect();
        assert!(tenths.iter().all(|lease| lease.len() == 1) && take(0.001).is_empty());
        for position in [8, 5, 1] {
            tenths.remove(position);
        }
        assert!(take(0.31).is_empty());
        assert_eq!(take(0.3).len(), 1);
    }

    #[test]
    fn several_cards_are_identical_and_come_all_or_none() {
        let offers = [("a", "x"), ("b", "y"), ("c", "y")].map(|(name, identity)| Offer { name, identity });
        let folder = tempfile::tempdir().unwrap();
        let take = |count| Ledger(folder.path().into()).take(&offers, count, 1.0).unwrap();
        let pair = take(2);
        assert_eq!(pair.iter().map(|(position, _)| *position).collect::<Vec<_>>(), [1, 2]);
        assert!(take(2).is_empty());
        assert_eq!(take(1)[0].0, 0);
    }
}
