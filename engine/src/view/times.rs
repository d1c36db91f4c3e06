//! The time of each file of a view, and the part of those times that goes into a key.
//!
//! No key holds the time of a source, or no two checkouts would share a result. A key holds the order of times, where an action can
//! have acted on that. A tool that compares two times either skips a file or overwrites one, so it leaves a file that it
//! has examined and not read. The key says how each such file's time compares with the others that the action saw.

use std::cmp::Reverse;
use std::sync::atomic::Ordering;

use bstr::ByteSlice;
use forge_cache::{FIXED_NANOS, Key, NANOS};
use forge_sandbox::{Ask, Error, Item, Question, View, ViewPath};

use super::clock::time_from_path;
use super::layers::Moment;
use super::{ActionView, Seen, ViewEntry};

const MAKE: [&[u8]; 3] = [b"make", b"gmake", b"bmake"];
/// Git writes the files of one folder within this time of each other.
const TIME_OF_A_CHECKOUT: i64 = NANOS / 5;

/// A file's time, before [`super::clock::Clock::shown`].
#[derive(Clone, Copy)]
struct Time {
    real: i64,
    /// For a file that is as Git checked it out: the time that it has in every clone.
    in_any_clone: Option<i64>,
}

/// A file of a footprint.
struct Examined<'a> {
    path: &'a ViewPath,
    time: Time,
    is_unread: bool,
}

impl ActionView {
    /// See [`forge_sandbox::View::modified`].
    pub(super) fn shown_time(&self, file: &ViewPath) -> Result<i64, Error> {
        if file.under_forge().is_none() {
            return self.time_in_toolchain(file);
        }
        if !self.compares_times {
            return Ok(self.borrowed_time(file)?.unwrap_or_else(|| time_from_path(file)));
        }
        let Some(time) = self.time_of(file)? else { return Ok(FIXED_NANOS) };
        let shows_real_times = self.adjustments.shows_real_times.load(Ordering::Relaxed);
        Ok(self.world.clock.shown(time.as_compared(shows_real_times)))
    }

    /// The time that an action which compares no times sees on `file`, if that does not follow from its path. Such a time is
    /// in the key, since Clang writes it into a precompiled header.
    pub(super) fn borrowed_time(&self, file: &ViewPath) -> Result<Option<i64>, Error> {
        if self.compares_times {
            return Ok(None);
        }
        let in_a_layer = self.layers.read().time_of(file, &self.visible);
        let original = match in_a_layer {
            Some((Moment::Set(time), _)) => return Ok(Some(time)),
            Some((_, original)) if original != *file => original,
            _ => return Ok(None),
        };
        // The sandbox may have guessed the original from its time alone, as for CMake's `cmake_pch.hxx`. A file of another
        // size is no copy, and keeps a time of its own.
        Ok(match (self.look_up(file)?, self.look_up(&original)?) {
            (Some(Item::File { size, .. }), Some(Item::File { size: other, .. })) if size != other => None,
            _ => Some(time_from_path(&original)),
        })
    }

    /// See [`forge_sandbox::View::folder_modified`].
    pub(super) fn shown_time_of_folder(&self, folder: &ViewPath) -> i64 {
        self.time_of_folder(folder).map_or(FIXED_NANOS, |time| self.world.clock.shown(time.real))
    }

    /// The toolchain has one fixed time, except for its Python sources. Python trusts a `.pyc` file only if it names
    /// the time of its source, and would otherwise compile the standard library again in every action.
    fn time_in_toolchain(&self, file: &ViewPath) -> Result<i64, Error> {
        if let Some(root) = self.toolchain.root {
            return Ok(self.world.root(root)?.time_of(&file.as_bytes()[1..]).cast_signed().saturating_mul(NANOS));
        }
        if file.name().ends_with(b".py")
            && let Some(ViewEntry::Disk(seen)) = self.find(file)?
        {
            return Ok(seen.signature.modified);
        }
        Ok(FIXED_NANOS)
    }

    /// `None` unless `path` is a source or a file of a layer.
    fn time_of(&self, path: &ViewPath) -> Result<Option<Time>, Error> {
        let clock = self.world.clock;
        let in_a_layer = match self.find(path)? {
            Some(ViewEntry::Disk(seen)) => return Ok(Some(self.time_of_source(&seen))),
            Some(ViewEntry::Blob { .. }) => self.layers.read().time_of(path, &self.visible),
            _ => None,
        };
        let real = match in_a_layer {
            None => return Ok(None),
            Some((Moment::Written(time), _)) => time,
            Some((Moment::Set(time), _)) => clock.of_real(time),
            Some((Moment::OfSource, source)) => match self.find_source(&source)? {
                Some(ViewEntry::Disk(seen)) => return Ok(Some(self.time_of_source(&seen))),
                _ => FIXED_NANOS,
            },
        };
        Ok(Some(Time { real, in_any_clone: None }))
    }

    /// `None` unless `path` is a folder that an earlier action has made or added to, and this one may compare times.
    fn time_of_folder(&self, path: &ViewPath) -> Option<Time> {
        if !self.compares_times
            || path.under_forge().is_none()
            || !matches!(self.find(path), Ok(Some(ViewEntry::Folder(_))))
        {
            return None;
        }
        Some(Time { real: self.layers.read().time_of_folder(path, &self.visible)?, in_any_clone: None })
    }

    fn time_of_source(&self, file: &Seen) -> Time {
        let clock = self.world.clock;
        let rank = self.generation.checkouts.rank_of(file, &self.world.workspace.root);
        Time { real: clock.of_real(file.signature.modified), in_any_clone: rank.map(|rank| clock.of_checkout(rank)) }
    }

    /// A hash of the order of times that a run with this footprint can have acted on, or `None` if there is none.
    /// `saw_real_times` says that the run saw the real order, and not that of a fresh clone.
    pub(crate) fn order_of_times<'a>(
        &self,
        footprint: impl Iterator<Item = &'a Question> + Clone,
        saw_real_times: bool,
    ) -> Result<Option<Key>, Error> {
        let files = self.files_that_may_be_compared(footprint.clone())?;
        if files.is_empty() {
            return Ok(None);
        }
        let is_real = saw_real_times || would_a_clone_mislead(&files, footprint);
        Ok(Some(hash_order(files, is_real)))
    }

    /// Whether the times of a fresh clone could mislead a run with this footprint.
    pub(crate) fn needs_real_times<'a>(
        &self,
        footprint: impl Iterator<Item = &'a Question> + Clone,
    ) -> Result<bool, Error> {
        Ok(would_a_clone_mislead(&self.files_that_may_be_compared(footprint.clone())?, footprint))
    }

    /// The files of the project that a run has examined or read. None, if it has read all that it examined.
    fn files_that_may_be_compared<'a>(
        &self,
        footprint: impl Iterator<Item = &'a Question> + Clone,
    ) -> Result<Vec<Examined<'a>>, Error> {
        let mut files = Vec::new();
        if !self.compares_times {
            return Ok(files);
        }
        let about_the_project = footprint.clone().filter(|question| question.path.under_forge().is_some());
        // Every path leads through folders, so theirs count only for `make`, which may have one as a target.
        if footprint.clone().any(is_make) {
            for Question { path, .. } in about_the_project.clone() {
                files.extend(self.time_of_folder(path).map(|time| Examined { path, time, is_unread: true }));
            }
        }
        let examined = about_the_project.filter(|question| question.ask >= Ask::Size);
        if files.is_empty() && !examined.clone().any(|question| question.ask == Ask::Size) {
            return Ok(files);
        }
        for Question { path, ask } in examined {
            if let Some(time) = self.time_of(path)? {
                files.push(Examined { path, time, is_unread: *ask == Ask::Size });
            }
        }
        if !files.iter().any(|file| file.is_unread) {
            files.clear();
        }
        Ok(files)
    }
}

impl Time {
    fn as_compared(self, is_real: bool) -> i64 {
        if is_real { self.real } else { self.in_any_clone.unwrap_or(self.real) }
    }
}

fn is_make(question: &Question) -> bool {
    question.ask == Ask::Content && MAKE.contains(&question.path.name().as_bytes())
}

fn would_a_clone_mislead<'a>(files: &[Examined<'_>], mut footprint: impl Iterator<Item = &'a Question>) -> bool {
    is_misordered_in_a_clone(files) || (was_changed_after_the_clone(files) && footprint.any(is_make))
}

/// Whether one of Git's files is clearly newer than another, and would not be in a fresh clone. A commit or a pull
/// leaves such times. They are the rule in a checkout in use, so they count only for `make`, which surely compares them.
fn was_changed_after_the_clone(files: &[Examined<'_>]) -> bool {
    let mut of_git =
        Vec::from_iter(files.iter().filter_map(|file| Some((file.time.in_any_clone?, Reverse(file.time.real)))));
    of_git.sort_unstable();
    let mut newest_so_far = i64::MIN;
    for (_, Reverse(real)) in of_git {
        if real.saturating_add(TIME_OF_A_CHECKOUT) < newest_so_far {
            return true;
        }
        newest_so_far = newest_so_far.max(real);
    }
    false
}

/// Whether a file that is not Git's has a time among those of Git's files, so that a clone's times could reverse a
/// comparison. An object file that was made before a `git pull` is one.
fn is_misordered_in_a_clone(files: &[Examined<'_>]) -> bool {
    let of_git = files.iter().filter_map(|file| Some([file.time.in_any_clone?, file.time.real])).flatten();
    let Some(oldest) = of_git.clone().min() else { return false };
    let newest = of_git.max().unwrap_or(oldest);
    files.iter().any(|file| file.time.in_any_clone.is_none() && (oldest..=newest).contains(&file.time.real))
}

fn hash_order(mut files: Vec<Examined<'_>>, is_real: bool) -> Key {
    let time = |file: &Examined<'_>| file.time.as_compared(is_real);
    let mut unread = Vec::from_iter(files.iter().filter(|file| file.is_unread).map(time));
    unread.sort_unstable();
    unread.dedup();
    let places = Vec::from_iter(files.iter().map(|file| unread.binary_search(&time(file))));

    // `file(COPY)` takes two files of one name for the same if they are less than a second apart.
    files.sort_by_key(|file| (file.path.name(), time(file)));
    let mut close_pairs = Vec::new();
    for pair in files.windows(2) {
        if let [older, newer] = pair
            && older.path.name() == newer.path.name()
            && (older.is_unread || newer.is_unread)
            && time(newer) - time(older) < NANOS
        {
            close_pairs.push((older.path, newer.path));
        }
    }
    Key::of(&(places, close_pairs))
}
