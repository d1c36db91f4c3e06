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

/// Halves, thirds, fifths, eighths, tenths and sixteenths all come out even.
const SLOTS: i64 = 240;

pub(super) struct Ledger(pub PathBuf);

impl Ledger {
    /// Any user may have made it, and any may use it.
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

    /// Takes `share` of each of `count` cards of one kind, or nothing. An offer is a card's name and kind; the answer
    /// gives positions among them. The emptiest go first, so that shards spread over all cards before they share one.
    pub fn take(&self, offers: &[(&str, &str)], count: usize, share: f64) -> io::Result<Vec<(usize, File)>> {
        let files =
            offers.iter().map(|(name, _)| self.open(&format!("{name}.1.lease"))).collect::<io::Result<Vec<_>>>()?;
        let folder = File::open(&self.0)?;
        folder.lock()?;
        // The tolerance keeps 0.1 * 240 from becoming 25.
        let wanted = ((share * SLOTS as f64 - 1e-6).ceil() as usize).max(1);
        let mut roomy = Vec::new();
        for (position, file) in files.into_iter().enumerate() {
            let free = free_slots(&file)?;
            roomy.extend((free.len() >= wanted).then_some((position, file, free)));
        }
        roomy.sort_by_key(|(_, _, free)| std::cmp::Reverse(free.len()));
        let kinds: Vec<_> = roomy.iter().map(|(position, ..)| offers[*position].1).collect();
        let kind = kinds.iter().find(|kind| kinds.iter().filter(|other| other == kind).count() >= count);
        let chosen = roomy.into_iter().filter(|(position, ..)| Some(&offers[*position].1) == kind).take(count);
        chosen
            .map(|(position, file, free)| {
                free[..wanted]
                    .iter()
                    .try_for_each(|&slot| fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_on(slot))).map(drop))?;
                Ok((position, file))
            })
            .collect()
    }
}

fn lock_on(slot: i64) -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: slot, l_len: 1, l_pid: 0 }
}

fn free_slots(file: &File) -> io::Result<Vec<i64>> {
    let (mut free, mut slot) = (Vec::new(), 0);
    while slot < SLOTS {
        let mut holder = lock_on(slot);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut holder))?;
        free.extend((i32::from(holder.l_type) == libc::F_UNLCK).then_some(slot));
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
        let take = |share| Ledger(folder.path().into()).take(&[("a", "kind")], 1, share).unwrap();
        let mut tenths: Vec<_> = (0..10).map(|_| take(0.1)).collect();
        assert!(tenths.iter().all(|lease| lease.len() == 1) && take(0.001).is_empty());
        [8, 5, 1].into_iter().for_each(|position| drop(tenths.remove(position)));
        assert!(take(0.31).is_empty());
        assert_eq!(take(0.3).len(), 1);
    }

    #[test]
    fn several_cards_are_of_one_kind_and_come_all_or_none() {
        let folder = tempfile::tempdir().unwrap();
        let take =
            |count| Ledger(folder.path().into()).take(&[("a", "x"), ("b", "y"), ("c", "y")], count, 1.0).unwrap();
        let pair = take(2);
        assert_eq!(pair.iter().map(|(position, _)| *position).collect::<Vec<_>>(), [1, 2]);
        assert!(take(2).is_empty());
        assert_eq!(take(1)[0].0, 0);
    }
}
