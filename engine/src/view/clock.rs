//! The times that actions see on files.
//!
//! Tools compare times and seldom need the date, so what counts is the order that a clean build would have:
//! sources, then each layer after those that its action saw, then what the running action writes. A whole build's layers
//! must fit in before the present, and a source may have been saved just now. So all recent times are shown
//! [`HEADROOM`] earlier, and the layers get the room that this leaves. Only [`Clock::shown`] applies that shift.

use forge_cache::{FIXED_NANOS, FileTime, Key, NANOS};
use forge_sandbox::ViewPath;

const HOUR: i64 = 3600 * NANOS;
const DAY: i64 = 24 * HOUR;
const HEADROOM: i64 = HOUR;
/// A time that is older than this is shown as it is.
const OLDEST_SHIFTED: i64 = 10 * HOUR;
/// A layer takes this part of the room that is left, so that a chain of any length fits.
const LAYERS_IN_THE_ROOM: i64 = 256;

/// The scale of times of one build. All times are in nanoseconds since 1970.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    /// The start of the build, in whole seconds.
    start: i64,
}

/// The stretch of time in which one layer's files count as written.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub begin: i64,
    pub end: i64,
}

impl Clock {
    pub fn starting_at(start: FileTime) -> Self {
        Self { start: (start.0 / NANOS + 1) * NANOS }
    }

    /// Places a real time, of a source or from an archive. One from during the build still comes before every layer,
    /// and one in the future after.
    pub(super) fn of_real(self, time: i64) -> i64 {
        if time <= self.start {
            time
        } else if time <= FileTime::now().0 + NANOS {
            self.start + (time - self.start) / 1000
        } else {
            time.saturating_add(HEADROOM)
        }
    }

    /// The time of the files in the `rank`th folder of a fresh checkout. It is recent, so that files from archives are
    /// older, and it changes only once a day.
    pub(super) fn of_checkout(self, rank: i64) -> i64 {
        (self.start / DAY - 4) * DAY + rank * NANOS
    }

    /// The span of a layer whose action saw layers that end at `after`. Layers that follow no other, such as the
    /// outputs of other targets, are spread by a hash of `first_path`, so that they seldom share a second.
    pub(super) fn span(self, after: Option<i64>, first_path: &[u8]) -> Span {
        let begin = after.unwrap_or_else(|| self.start + (60 + small_hash(first_path) % 600) * NANOS);
        Span { begin, end: begin + ((self.start + HEADROOM - 60 * NANOS - begin) / LAYERS_IN_THE_ROOM).max(1) }
    }

    /// What `stat` gives for `time`. The order of any two times stays the same.
    pub(super) fn shown(self, time: i64) -> i64 {
        let oldest_shifted = self.start - OLDEST_SHIFTED;
        if time <= oldest_shifted {
            time
        } else if time <= oldest_shifted + 2 * HEADROOM {
            oldest_shifted + (time - oldest_shifted) / 2
        } else {
            time - HEADROOM
        }
    }
}

/// The time of a file for an action that compares no times, such as a compile.
///
/// It never changes, since Clang rejects a precompiled header if one of its headers has another time. It differs from
/// path to path, since GCC takes two `#pragma once` headers with the same time and text for one.
pub fn time_from_path(path: &ViewPath) -> i64 {
    FIXED_NANOS + small_hash(path.as_bytes()) * NANOS
}

/// A number under 2^28. So many seconds are eight years.
pub(super) fn small_hash(bytes: &[u8]) -> i64 {
    i64::from(Key::of(&bytes).0.first_chunk().copied().map_or(0, u32::from_le_bytes) >> 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_chain_of_layers_is_shown_after_every_source_and_before_the_present() {
        let now = FileTime::now();
        let clock = Clock::starting_at(now);
        let mut times = Vec::from_iter((0..=48).rev().map(|half_hours| clock.of_real(now.0 - half_hours * HOUR / 2)));
        let mut after = None;
        for _ in 0..20_000 {
            let span = clock.span(after, b"");
            times.push(span.begin);
            after = Some(span.end);
        }
        let shown = Vec::from_iter(times.iter().map(|time| clock.shown(*time)).chain([now.0]));
        assert!(shown.is_sorted_by(|a, b| a < b));
        assert_eq!(shown[0], now.0 - DAY);
    }
}
