//! The system calls of x86-64 that name a path, or that would take a command out of the tracer's sight.

/// What a command did that a tracer would break, or could not follow. It completes a sentence about the command.
pub(crate) type UntraceableReason = &'static str;

/// What a call does to a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PathUse {
    /// The call learns what kind of thing is there, or makes something where there is nothing.
    Probe,
    Stat,
    Read,
    Run,
    List,
    /// What was there stays, with a change.
    Change,
    /// What was there is lost.
    Replace,
    Remove,
    /// What was there gets another name.
    Move,
}

/// A path that a call names. `folder` and `path` are positions among the call's arguments.
#[derive(Clone, Copy)]
pub(crate) struct PathArgument {
    /// The descriptor of the folder where a relative path starts, if that is not the working folder.
    pub folder: Option<usize>,
    pub path: usize,
    pub purpose: PathUse,
    pub follow: Follow,
    /// Whether the call makes something there if there is nothing.
    pub creates: bool,
}

/// Whether a link at the end of the path is followed.
#[derive(Clone, Copy)]
pub(crate) enum Follow {
    Always,
    Never,
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`.
    Unless(usize),
    /// If this argument has `AT_SYMLINK_FOLLOW`.
    If(usize),
}

/// How a system call names its paths.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    One(PathArgument),
    Two(PathArgument, PathArgument),
    /// `open` or `openat`. Its flags are in the argument after the path.
    Open {
        folder: Option<usize>,
        path: usize,
    },
    /// `openat2`, whose flags are in a `struct open_how`.
    OpenHow,
    /// `renameat2`, which may swap its paths.
    Rename(PathArgument, PathArgument),
    /// `connect` or `bind`, whose address may be a path.
    Socket,
    /// `getdents64` if `is_modern`, and else `getdents`.
    List {
        is_modern: bool,
    },
    Untraceable(UntraceableReason),
}

pub(crate) const USES_PTRACE: UntraceableReason = "uses ptrace, as debuggers do";
pub(crate) const RENAMES_A_FOLDER: UntraceableReason = "renames a folder of its view";
pub(crate) const MAKES_32_BIT_CALLS: UntraceableReason = "makes 32-bit system calls";
pub(crate) const MOVES_ITS_ROOT: UntraceableReason = "changes its mounts or its root";

/// The highest call number that [`describe`] knows. Every higher one gives ENOSYS, as on an older kernel, since it may
/// name a path.
pub(crate) const LAST_KNOWN: u32 = 452;
pub(crate) const CLONE: u32 = 56;
pub(crate) const CLONE3: u32 = 435;
pub(crate) const WAIT4: u32 = 61;
pub(crate) const PTRACE: u32 = 101;
/// The filter answers this call with ENOSYS, since no filter sees the paths that go through a ring. Programs then use
/// older calls.
pub(crate) const IO_URING_SETUP: u32 = 425;
/// The filter answers this call with ENOSYS when it traces paths. The pidfd of a traced child says that the child has
/// ended before its parent can reap it, at which sccache panics.
pub(crate) const PIDFD_OPEN: u32 = 434;

/// The calls that name no path, and that the `rewrite` sandbox must see too.
pub(crate) const ALSO_REWRITTEN: [i64; 28] = [
    libc::SYS_getcwd,
    libc::SYS_prctl,
    // These may change a file that is open only for reading.
    libc::SYS_fchmod,
    libc::SYS_fchown,
    libc::SYS_fremovexattr,
    libc::SYS_fsetxattr,
    // These show or change the user, or the name of the host.
    libc::SYS_fstat,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getgid,
    libc::SYS_getgroups,
    libc::SYS_getresgid,
    libc::SYS_getresuid,
    libc::SYS_getuid,
    libc::SYS_setfsgid,
    libc::SYS_setfsuid,
    libc::SYS_setgid,
    libc::SYS_setgroups,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setreuid,
    libc::SYS_setuid,
    libc::SYS_uname,
    // These have the address of a socket, as `sendto` may.
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_sendmmsg,
    libc::SYS_sendmsg,
];

/// What the call with this number does to paths. `None` if it names none.
pub(crate) fn describe(number: u64) -> Option<Call> {
    use Follow::{Always, If, Never, Unless};
    use PathUse::{Change, Move, Probe, Read, Remove, Replace, Run, Stat};
    let plain = |path, purpose, follow| PathArgument { folder: None, path, purpose, follow, creates: false };
    let at = |folder, purpose, follow| PathArgument { folder: Some(folder), ..plain(folder + 1, purpose, follow) };
    let new = |argument| PathArgument { creates: true, ..argument };
    Some(match number {
        2 /* open */ => Call::Open { folder: None, path: 0 },
        257 /* openat */ => Call::Open { folder: Some(0), path: 1 },
        437 /* openat2 */ => Call::OpenHow,
        85 /* creat */ => Call::One(new(plain(0, Replace, Always))),
        4 /* stat */ => Call::One(plain(0, Stat, Always)),
        6 /* lstat */ => Call::One(plain(0, Stat, Never)),
        262 /* newfstatat */ => Call::One(at(0, Stat, Unless(3))),
        332 /* statx */ => Call::One(at(0, Stat, Unless(2))),
        21 /* access */ | 80 /* chdir */ | 137 /* statfs */ | 191 /* getxattr */ | 194 /* listxattr */ => {
            Call::One(plain(0, Probe, Always))
        }
        89 /* readlink */ | 192 /* lgetxattr */ | 195 /* llistxattr */ => Call::One(plain(0, Probe, Never)),
        267 /* readlinkat */ => Call::One(at(0, Probe, Never)),
        83 /* mkdir */ | 133 /* mknod */ => Call::One(new(plain(0, Probe, Never))),
        258 /* mkdirat */ | 259 /* mknodat */ => Call::One(new(at(0, Probe, Never))),
        269 /* faccessat */ => Call::One(at(0, Probe, Always)),
        439 /* faccessat2 */ => Call::One(at(0, Probe, Unless(3))),
        303 /* name_to_handle_at */ => Call::One(at(0, Probe, If(4))),
        88 /* symlink */ => Call::One(new(plain(1, Probe, Never))),
        266 /* symlinkat */ => Call::One(new(at(1, Probe, Never))),
        // The copies that come later must not look like the command's own doing.
        254 /* inotify_add_watch */ => Call::One(plain(1, Read, Always)),
        301 /* fanotify_mark */ => Call::One(at(3, Read, Always)),
        59 /* execve */ => Call::One(plain(0, Run, Always)),
        322 /* execveat */ => Call::One(at(0, Run, Unless(4))),
        76 /* truncate */ | 90 /* chmod */ | 92 /* chown */ | 132 /* utime */ | 235 /* utimes */
        | 188 /* setxattr */ | 197 /* removexattr */ => Call::One(plain(0, Change, Always)),
        94 /* lchown */ | 189 /* lsetxattr */ | 198 /* lremovexattr */ => Call::One(plain(0, Change, Never)),
        261 /* futimesat */ | 268 /* fchmodat */ => Call::One(at(0, Change, Always)),
        260 /* fchownat */ => Call::One(at(0, Change, Unless(4))),
        280 /* utimensat */ | 452 /* fchmodat2 */ => Call::One(at(0, Change, Unless(3))),
        84 /* rmdir */ | 87 /* unlink */ => Call::One(plain(0, Remove, Never)),
        263 /* unlinkat */ => Call::One(at(0, Remove, Never)),
        86 /* link */ => Call::Two(plain(0, Change, Never), new(plain(1, Probe, Never))),
        265 /* linkat */ => Call::Two(at(0, Change, If(4)), new(at(2, Probe, Never))),
        82 /* rename */ => Call::Two(plain(0, Move, Never), new(plain(1, Replace, Never))),
        264 /* renameat */ => Call::Two(at(0, Move, Never), new(at(2, Replace, Never))),
        316 /* renameat2 */ => Call::Rename(at(0, Move, Never), new(at(2, Replace, Never))),
        42 /* connect */ | 49 /* bind */ => Call::Socket,
        78 /* getdents */ => Call::List { is_modern: false },
        217 /* getdents64 */ => Call::List { is_modern: true },
        155 /* pivot_root */ | 161 /* chroot */ | 165 /* mount */ | 308 /* setns */ | 428 /* open_tree */
        | 429 /* move_mount */ | 430 /* fsopen */ => Call::Untraceable(MOVES_ITS_ROOT),
        _ => return None,
    })
}

/// The path of an `open` with these flags.
pub(crate) fn opening(folder: Option<usize>, path: usize, flags: i32) -> PathArgument {
    let has = |wanted: i32| flags & wanted == wanted;
    let is_exclusive = has(libc::O_CREAT | libc::O_EXCL);
    let purpose = match flags & libc::O_ACCMODE {
        _ if has(libc::O_PATH) => PathUse::Stat,
        _ if is_exclusive => PathUse::Probe,
        _ if has(libc::O_TRUNC) => PathUse::Replace,
        libc::O_RDONLY => PathUse::Read,
        _ => PathUse::Change,
    };
    let follow = if is_exclusive || has(libc::O_NOFOLLOW) { Follow::Never } else { Follow::Always };
    PathArgument { folder, path, purpose, follow, creates: has(libc::O_CREAT) }
}
