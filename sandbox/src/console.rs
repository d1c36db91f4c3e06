//! A command's standard streams, as forge holds them.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use serde::{Deserialize, Serialize};

use crate::Secrets;
use crate::helper::window_size;
use crate::secrets::StreamMasker;

const SMALL_PIECE: usize = 16 << 10;
const PAUSE: Duration = Duration::from_micros(500);

/// Whatever else happens to a command's output, it is kept.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Console {
    #[default]
    Silent,
    /// It goes to forge's standard error as it comes.
    Streamed,
    /// The command has forge's standard input and output, through a terminal of its own if those are one.
    Attached,
}

pub(crate) struct Streams {
    console: Console,
    output: File,
    /// How to set the user's terminal back, while its keys go to the command's.
    terminal: Option<Termios>,
    takes_keys: bool,
    masker: StreamMasker,
}

/// The command's ends.
pub(crate) struct Ends {
    pub input: Option<OwnedFd>,
    pub output: OwnedFd,
}

impl Streams {
    pub fn open(console: Console, secrets: &Secrets) -> io::Result<(Self, Ends)> {
        let (keys, is_attached) = (io::stdin(), console == Console::Attached);
        if !(is_attached && keys.is_terminal() && io::stdout().is_terminal()) {
            let ((ours, theirs), input) = (io::pipe()?, is_attached.then(|| keys.as_fd().try_clone_to_owned()));
            let masker = StreamMasker::new(secrets.clone());
            let streams =
                Self { console, output: OwnedFd::from(ours).into(), terminal: None, takes_keys: false, masker };
            return Ok((streams, Ends { input: input.transpose()?, output: theirs.into() }));
        }
        // A debugger hands its terminal back and forth, which it cannot do with one from outside its PID namespace.
        let settings = tcgetattr(&keys)?;
        let (pair, mut raw) = (nix::pty::openpty(&window_size(keys.as_fd())?, &settings)?, settings.clone());
        for end in [&pair.master, &pair.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        cfmakeraw(&mut raw);
        tcsetattr(&keys, SetArg::TCSADRAIN, &raw)?;
        // A person at a terminal must see each key at once, so nothing is held back to be masked.
        let masker = StreamMasker::new(Secrets::default());
        let streams = Self { console, output: pair.master.into(), terminal: Some(settings), takes_keys: true, masker };
        Ok((streams, Ends { input: Some(pair.slave.try_clone()?), output: pair.slave }))
    }

    /// How much the command has written, which is 0 after its last process. `None` if nothing came in time.
    pub fn read(&mut self, buffer: &mut [u8], milliseconds: u8) -> io::Result<Option<usize>> {
        let keys = io::stdin();
        let mut both = [self.output.as_fd(), keys.as_fd()].map(|stream| PollFd::new(stream, PollFlags::POLLIN));
        match poll(&mut both[..=usize::from(self.takes_keys)], milliseconds) {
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
            Err(error) if error.raw_os_error() == Some(libc::EIO) => 0,
            length => length?,
        };
        // A closed pipe is no reason to fail a command.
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
        self.terminal.iter().for_each(|settings| _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, settings));
    }
}
