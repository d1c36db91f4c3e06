//! A command's standard streams, as forge holds them.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};

use crate::secrets::StreamMasker;
use crate::system_calls::window_size;
use crate::{Console, Secrets};

/// After a read of fewer bytes than this, forge waits for [`PAUSE`], so that more output can gather.
const SMALL_PIECE: usize = 16 << 10;
const PAUSE: Duration = Duration::from_micros(500);

/// forge's ends of a command's standard streams.
pub(crate) struct Streams {
    console: Console,
    output: File,
    /// The settings to restore the user's terminal to. It is in raw mode while its keys go to the command's terminal.
    terminal: Option<Termios>,
    /// Whether forge passes what the user types on to the command's terminal.
    takes_keys: bool,
    masker: StreamMasker,
}

/// The command's ends of its standard streams. Without `input`, it reads from `/dev/null`.
pub(crate) struct CommandEnds {
    pub input: Option<OwnedFd>,
    pub output: OwnedFd,
}

impl Streams {
    pub fn open(console: Console, secrets: &Secrets) -> io::Result<(Self, CommandEnds)> {
        if console == Console::Attached && io::stdin().is_terminal() && io::stdout().is_terminal() {
            Self::open_terminal(console)
        } else {
            Self::open_pipe(console, secrets)
        }
    }

    fn open_pipe(console: Console, secrets: &Secrets) -> io::Result<(Self, CommandEnds)> {
        let (ours, theirs) = io::pipe()?;
        let input = if console == Console::Attached { Some(io::stdin().as_fd().try_clone_to_owned()?) } else { None };
        let masker = StreamMasker::new(secrets.clone());
        let streams = Self { console, output: OwnedFd::from(ours).into(), terminal: None, takes_keys: false, masker };
        Ok((streams, CommandEnds { input, output: theirs.into() }))
    }

    /// Gives the command a pseudo-terminal of its own. A debugger hands its terminal back and forth between itself and
    /// its program, which it cannot do with a terminal from outside its PID namespace.
    fn open_terminal(console: Console) -> io::Result<(Self, CommandEnds)> {
        let keys = io::stdin();
        let settings = tcgetattr(&keys)?;
        let pair = nix::pty::openpty(&window_size(keys.as_fd())?, &settings)?;
        let mut raw = settings.clone();
        for end in [&pair.master, &pair.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        cfmakeraw(&mut raw);
        tcsetattr(&keys, SetArg::TCSADRAIN, &raw)?;
        // A person at a terminal must see each key at once, so nothing is held back to be masked.
        let masker = StreamMasker::new(Secrets::default());
        let streams = Self { console, output: pair.master.into(), terminal: Some(settings), takes_keys: true, masker };
        Ok((streams, CommandEnds { input: Some(pair.slave.try_clone()?), output: pair.slave }))
    }

    /// Reads the command's next output into `buffer`, shows it if the console asks for that, and gives its length.
    ///
    /// The length is 0 once the command's last process has ended. `None` means that no output came in time.
    pub fn read(&mut self, buffer: &mut [u8], milliseconds: u8) -> io::Result<Option<usize>> {
        let keys = io::stdin();
        let mut both = [self.output.as_fd(), keys.as_fd()].map(|stream| PollFd::new(stream, PollFlags::POLLIN));
        let watched = if self.takes_keys { &mut both[..] } else { &mut both[..1] };
        match poll(watched, milliseconds) {
            Ok(0) | Err(Errno::EINTR) => return Ok(None),
            ready => ready?,
        };
        let [has_output, has_keys] = both.map(|stream| stream.any() == Some(true));
        if !has_output && has_keys {
            let length = nix::unistd::read(&keys, buffer).unwrap_or(0);
            self.takes_keys = length > 0 && self.output.write_all(&buffer[..length]).is_ok();
            return Ok(None);
        }
        let length = match self.output.read(buffer) {
            // A terminal reports with EIO that its other end has closed.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => 0,
            length => length?,
        };
        // Errors in showing the output are ignored: that forge's own output is closed is no reason to fail a command.
        match self.console {
            // A test that flushes each of its lines would otherwise spend its time waking this thread.
            Console::Silent if (1..SMALL_PIECE).contains(&length) => std::thread::sleep(PAUSE),
            Console::Silent => {}
            Console::Streamed => _ = io::stderr().write_all(&self.masker.take(&buffer[..length])),
            Console::Attached => {
                let shown = self.masker.take(&buffer[..length]);
                io::stdout().write_all(&shown).and_then(|()| io::stdout().flush()).ok();
            }
        }
        Ok(Some(length))
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        if let Some(settings) = &self.terminal {
            tcsetattr(io::stdin(), SetArg::TCSADRAIN, settings).ok();
        }
    }
}
