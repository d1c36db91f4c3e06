//! The resource limits of a command, as `ulimit` shows them.
//!
//! A process inherits its limits, and they change what it does: a deep recursion crashes, or AddressSanitizer cannot
//! start. So each command gets the same soft limits, whatever those of forge's caller are.

use std::collections::BTreeMap;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

pub const UNLIMITED: u64 = RLIM_INFINITY;

/// The soft limits that a target has chosen, by their names.
pub type ResourceLimits = BTreeMap<String, u64>;

struct Limit {
    name: &'static str,
    resource: Resource,
    usual: Usual,
}

/// The soft limit of a command whose target has not chosen one.
enum Usual {
    Fixed(u64),
    /// The hard limit, since machines have no value in common. A hard limit below `least` may change a result.
    Highest {
        least: u64,
    },
}

const LIMITS: [Limit; 8] = [
    Limit { name: "address_space", resource: Resource::RLIMIT_AS, usual: Usual::Fixed(UNLIMITED) },
    Limit { name: "cpu_time", resource: Resource::RLIMIT_CPU, usual: Usual::Fixed(UNLIMITED) },
    Limit { name: "data", resource: Resource::RLIMIT_DATA, usual: Usual::Fixed(UNLIMITED) },
    Limit { name: "file_size", resource: Resource::RLIMIT_FSIZE, usual: Usual::Fixed(UNLIMITED) },
    Limit { name: "locked_memory", resource: Resource::RLIMIT_MEMLOCK, usual: Usual::Highest { least: 64 << 10 } },
    Limit { name: "open_files", resource: Resource::RLIMIT_NOFILE, usual: Usual::Fixed(4096) },
    Limit { name: "processes", resource: Resource::RLIMIT_NPROC, usual: Usual::Highest { least: 1024 } },
    Limit { name: "stack", resource: Resource::RLIMIT_STACK, usual: Usual::Fixed(8 << 20) },
];

/// The limits that a target cannot choose. Each is raised to its hard limit.
const MINOR_LIMITS: [Resource; 6] = [
    Resource::RLIMIT_LOCKS,
    Resource::RLIMIT_MSGQUEUE,
    Resource::RLIMIT_NICE,
    Resource::RLIMIT_RTPRIO,
    Resource::RLIMIT_RTTIME,
    Resource::RLIMIT_SIGPENDING,
];

/// The names of the limits that a target may choose.
pub fn limit_names() -> impl Iterator<Item = &'static str> {
    LIMITS.iter().map(|limit| limit.name)
}

/// Sets a soft limit of this process, as far as its hard limit allows.
fn set_soft_limit(resource: Resource, wanted: u64) -> nix::Result<()> {
    let (_, hard) = getrlimit(resource)?;
    setrlimit(resource, wanted.min(hard), hard)
}

/// Gives this process the soft limits that every command starts from.
pub(crate) fn apply_usual() -> nix::Result<()> {
    for limit in &LIMITS {
        let wanted = match limit.usual {
            Usual::Fixed(value) => value,
            Usual::Highest { .. } => UNLIMITED,
        };
        set_soft_limit(limit.resource, wanted)?;
    }
    for resource in MINOR_LIMITS {
        set_soft_limit(resource, UNLIMITED)?;
    }
    Ok(())
}

/// Gives this process the limits that a target has chosen. It allocates nothing, so it may be called between `fork` and
/// `exec`.
pub(crate) fn apply_chosen(chosen: &ResourceLimits) -> nix::Result<()> {
    for limit in &LIMITS {
        if let Some(value) = chosen.get(limit.name) {
            set_soft_limit(limit.resource, *value)?;
        }
    }
    Ok(())
}

/// Describes each limit that this process cannot give a command in full, because its own hard limit is lower.
pub(crate) fn shortfalls(chosen: &ResourceLimits) -> Vec<String> {
    let mut found = Vec::new();
    for limit in &LIMITS {
        let (Usual::Fixed(usual) | Usual::Highest { least: usual }) = limit.usual;
        let needed = chosen.get(limit.name).copied().unwrap_or(usual);
        if let Ok((_, hard)) = getrlimit(limit.resource)
            && hard < needed
        {
            let needed = if needed == UNLIMITED { "unlimited".to_owned() } else { needed.to_string() };
            found.push(format!("the hard limit on `{}` is {hard} instead of {needed}", limit.name));
        }
    }
    found
}
