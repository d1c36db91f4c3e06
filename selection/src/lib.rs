//! Tells whether a change to a program can affect a process, from the functions that the process has run.
//!
//! The unit is a *section* of an object file, which with `-ffunction-sections -fdata-sections` is one function or one
//! variable. A *module* is a program or a shared library. This crate reads no file and starts no process. Start at
//! [`Program`], and go on with [`Selector`].
//!
//! | File              | Job                                                                         |
//! |-------------------|-----------------------------------------------------------------------------|
//! | `link_map.rs`     | Reads where the linker has put each section                                 |
//! | `object_file.rs`  | Reads an object file, and `linked.rs` a module                              |
//! | `placement.rs`    | Finds each section of the map among the objects, and checks its bytes       |
//! | `sections.rs`     | Hashes each section's own content, and lists its references                 |
//! | `program.rs`      | Resolves those references as the linker and the loader do                   |
//! | `arrays.rs`       | Finds the embedded kernels, whose reads are recorded too                    |
//! | `padding.rs`      | Gives each of them pages of its own, after its compile                      |
//! | `hashing.rs`      | Hashes each section with all the data that it refers to                     |
//! | `record.rs`       | The files of the recorder, which is the C in `recorder/`                    |
//! | `start_up.rs`     | Finds which initialisers a function depends on                              |
//! | `symbols.rs`      | What the names of GoogleTest, the GPU runtimes and the C library mean       |
//! | `selector.rs`     | Turns a record into a question, and answers that for any build of the program |

mod arrays;
mod hashing;
mod link_map;
mod linked;
mod object_file;
mod padding;
mod placement;
mod program;
mod record;
mod sections;
mod selector;
mod start_up;
mod symbols;

pub use padding::give_arrays_their_own_pages;
pub use program::{Files, Program, ProgramBuilder};
pub use record::{FOLDER, RECORDER, Record, VERSION};
pub use selector::Selector;

/// Why a whole file has to stand for its functions. The text is a clause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotUnderstood(pub String);

impl NotUnderstood {
    pub fn new(why: impl Into<String>) -> Self {
        Self(why.into())
    }
}

impl From<object::Error> for NotUnderstood {
    fn from(error: object::Error) -> Self {
        Self(format!("a file cannot be read: {error}"))
    }
}

type Result<T> = std::result::Result<T, NotUnderstood>;
