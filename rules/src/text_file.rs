//! Reads a text file of the workspace so that a snapshot notices when it changes.

use forge_engine::{Location, Problem, World};

const LARGEST: u64 = 16 << 20;

/// `path` is relative to the workspace root.
pub(crate) fn read(world: &World, path: &str) -> Result<Option<String>, Problem> {
    let disk = world.disk();
    let Some(file) = disk.resolve(&world.workspace.root.join(path))?.filter(|file| file.signature.is_file()) else {
        return Ok(None);
    };
    if file.signature.size > LARGEST {
        return Err(Problem::input(format!("{path} is larger than {} MiB", LARGEST >> 20)));
    }
    decode(path, disk.read(&file)?).map(Some)
}

/// UTF-8, without its byte order mark, and with the line ends of Linux.
pub fn decode(path: &str, bytes: Vec<u8>) -> Result<String, Problem> {
    match String::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")),
        Err(error) => {
            let offset = error.utf8_error().valid_up_to();
            let location = Location::new(path, &String::from_utf8_lossy(error.as_bytes()), offset..offset);
            Err(Problem::input(format!("{path} is not UTF-8 text")).at(&location).hint("save it as UTF-8"))
        }
    }
}
