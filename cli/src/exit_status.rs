//! The exit status for each kind of problem.

use forge_engine::Blame;

/// If a build has problems of several kinds, the first in this list counts.
const EXIT_STATUSES: [(Blame, u8); 9] = [
    (Blame::Interrupt, 130),
    (Blame::Input, 2),
    (Blame::Action, 1),
    (Blame::Edited, 1),
    (Blame::Lesson, 1),
    (Blame::Test, 3),
    (Blame::Machine, 5),
    (Blame::Transient, 5),
    (Blame::NoTests, 4),
];

pub fn exit_status(blames: &[Blame]) -> u8 {
    EXIT_STATUSES.iter().find(|(blame, _)| blames.contains(blame)).map_or(0, |(_, status)| *status)
}

/// What another forge process, which ended with a status other than 0, has met.
pub fn blame_of(status: u8) -> Blame {
    let blames = EXIT_STATUSES.iter().filter(|(blame, _)| !matches!(blame, Blame::Interrupt | Blame::Input));
    blames.into_iter().find(|(_, known)| *known == status).map_or(Blame::Action, |(blame, _)| *blame)
}
