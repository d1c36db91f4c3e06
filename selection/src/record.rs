//! The two files of the recorder, which `recorder/breakpoints.c` reads and writes. All numbers are little-endian.
//!
//! - `table` has five counts of 32 bits: modules, arrays, functions, registrations, and the capacity of the log. After 32 bits
//!   of padding come the [`Landmarks`] of each module, each array's module, address and size, each function's address, and
//!   each function's kind in a byte.
//! - `record` has six numbers of 32 bits: a trouble, the start-ups begun, those ended, the processes that have come to their
//!   end, the floating-point mode, and the length of the log. For a listing the log follows, with a phase in the top two bits
//!   of each function's number. For a test, a set of functions for each phase follows, and then the set of the arrays read.
//!
//! Neither file outlasts the build of the program that it is about.

use crate::linked::Linked;
use crate::sections::Function;
use crate::{NotUnderstood, Program, Result, symbols};

/// Raise it when the recorder or the analysis changes. It is in the key of each result that rests on them.
pub const VERSION: u32 = 3;
/// Where the recorder has its files in a sandbox.
pub const FOLDER: &str = "/forge/test/functions";
/// The shared library to preload.
pub const RECORDER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/recorder.so"));

const BREAKPOINT: u8 = 0xcc;
const LONGEST_NAME: usize = 256;
const ELF_HEADER_SIZE: usize = 64;
const PHASE_SHIFT: u32 = 30;
/// A listing's log has room for each function this often, and for [`SMALLEST_LOG`] more.
const HITS_OF_EACH_FUNCTION: usize = 8;
const SMALLEST_LOG: usize = 1 << 16;

/// What the numbers of `enum trouble` mean, from 1.
const TROUBLES: [&str; 6] = [
    "it uses SIGTRAP itself",
    "it starts another program",
    "it reads its own file",
    "the recorder cannot watch it",
    "its start-up is too long to record",
    "the recorder's SIGTRAP has ended a process of it",
];
const CHILD_DIED_OF_SIGTRAP: u32 = 6;
/// The values of `enum kind`, and those of `enum phase` in a log.
const PLAIN: u8 = 0;
const INITIALISER: u8 = 1;
const REGISTRATION: u8 = 2;
const START_UP: u32 = 0;
const MAIN: u32 = 1;
const EXIT: u32 = 2;

/// How the recorder knows a module in memory.
pub(crate) struct Landmarks {
    bytes: Vec<u8>,
    functions: usize,
}

impl Landmarks {
    pub fn of(name: &[u8], linked: &Linked<'_>, functions: &[Function]) -> Result<Self> {
        let is_unfit = |function: &Function| {
            function.address > u32::MAX.into()
                || linked.bytes_at(function.address, 1).is_none_or(|it| it == [BREAKPOINT])
        };
        let landmarks = linked.landmarks().filter(|_| name.len() < LONGEST_NAME && !functions.iter().any(is_unfit));
        let (header, dynamic) = landmarks.ok_or_else(|| NotUnderstood::new("the recorder cannot watch it"))?;
        let mut bytes = name.to_vec();
        bytes.resize(LONGEST_NAME, 0);
        bytes.extend_from_slice(&linked.data[..ELF_HEADER_SIZE]);
        bytes.extend([header, dynamic, linked.data.len() as u64].map(u64::to_le_bytes).as_flattened());
        Ok(Self { bytes, functions: functions.len() })
    }
}

impl Program {
    /// The table for a run that lists the cases, and so shows the program's start-up.
    pub fn table_for_a_listing(&self) -> Vec<u8> {
        self.table(0, SMALLEST_LOG + HITS_OF_EACH_FUNCTION * self.functions.len())
    }

    pub(crate) fn table(&self, registrations: usize, log_capacity: usize) -> Vec<u8> {
        let mut table = Vec::new();
        let add = |table: &mut Vec<u8>, numbers: &[usize]| {
            table.extend(numbers.iter().flat_map(|number| (*number as u32).to_le_bytes()));
        };
        add(&mut table, &[self.modules.len(), self.arrays.len(), self.functions.len(), registrations, log_capacity, 0]);
        let mut first_function = 0;
        for module in &self.modules {
            table.extend_from_slice(&module.bytes);
            add(&mut table, &[first_function, module.functions]);
            first_function += module.functions;
        }
        for array in &self.arrays {
            add(&mut table, &[array.module, array.address, array.size].map(|number| number as usize));
        }
        for function in &self.functions {
            add(&mut table, &[function.address as usize]);
        }
        for (position, function) in self.functions.iter().enumerate() {
            table.push(if symbols::registers_cases(self.names.text(function.name)) {
                REGISTRATION
            } else if self.initialisers.contains(&(position as u32)) {
                INITIALISER
            } else {
                PLAIN
            });
        }
        table
    }
}

/// A record that shows no trouble.
struct Body {
    /// Whether each process has come to its end, where it notes the arrays that it has read.
    have_all_ended: bool,
    floating_point_mode: u32,
    log_length: usize,
    words: Vec<u32>,
}

fn body_of(record: &[u8]) -> Result<Body> {
    let words = Vec::from_iter(record.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    match words[..] {
        [0, begun, start_ups_ended, processes_ended, floating_point_mode, log_length, ref rest @ ..]
            if begun > 0 && begun == start_ups_ended =>
        {
            let log_length = log_length as usize;
            Ok(Body { have_all_ended: processes_ended == begun, floating_point_mode, log_length, words: rest.to_vec() })
        }
        [trouble, ..] if trouble > 0 => {
            Err(TROUBLES.get(trouble as usize - 1).map_or_else(damaged, |it| NotUnderstood::new(*it)))
        }
        _ => Err(damaged()),
    }
}

fn damaged() -> NotUnderstood {
    NotUnderstood::new("its record is missing or incomplete")
}

/// Takes a set of numbers below `count` off the start of `words`, and gives its members.
fn take_set(words: &mut &[u32], count: usize) -> Result<Vec<u32>> {
    let set = words.split_off(..count.div_ceil(32)).ok_or_else(damaged)?;
    let mut members = Vec::new();
    for (position, word) in set.iter().enumerate().filter(|(_, word)| **word != 0) {
        members.extend((0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| position as u32 * 32 + bit));
    }
    if members.last().is_some_and(|last| *last as usize >= count) { Err(damaged()) } else { Ok(members) }
}

/// What a run that lists the cases has run, by the positions of the functions.
#[derive(Default)]
pub(crate) struct Listing {
    /// The functions of each initialiser and of each registration, starting with that one.
    pub steps: Vec<Vec<u32>>,
    /// Those outside any step, until `main` returns.
    pub main: Vec<u32>,
    pub exit: Vec<u32>,
    /// A hash of the processor's control words at the start of `main`, and at its end.
    pub floating_point_mode: u32,
}

impl Listing {
    pub fn parse(record: &[u8], program: &Program) -> Result<Self> {
        let Body { floating_point_mode, log_length, words, .. } = body_of(record)?;
        let mut listing = Self { floating_point_mode, ..Self::default() };
        for word in words.get(..log_length).ok_or_else(damaged)? {
            let function = word & ((1 << PHASE_SHIFT) - 1);
            if function as usize >= program.functions.len() {
                return Err(damaged());
            }
            match word >> PHASE_SHIFT {
                START_UP => listing.steps.last_mut().ok_or_else(damaged)?.push(function),
                MAIN => listing.main.push(function),
                EXIT => listing.exit.push(function),
                _ => listing.steps.push(vec![function]),
            }
        }
        Ok(listing)
    }
}

/// What the processes of a test have run, by the positions of the functions. One may come more than once.
#[derive(Default)]
pub struct Record {
    pub(crate) start_up: Vec<u32>,
    pub(crate) main: Vec<u32>,
    pub(crate) exit: Vec<u32>,
    /// The positions of the arrays that they may have read.
    pub(crate) arrays: Vec<u32>,
}

impl Record {
    /// Adds the `file` that the recorder has written for one command.
    pub fn add(&mut self, file: &[u8], program: &Program) -> Result<()> {
        let body = body_of(file)?;
        let mut words = &body.words[..];
        for phase in [&mut self.start_up, &mut self.main, &mut self.exit] {
            phase.extend(take_set(&mut words, program.functions.len())?);
        }
        self.arrays.extend(take_set(&mut words, program.arrays.len())?);
        if !body.have_all_ended {
            self.arrays.extend(0..program.arrays.len() as u32);
        }
        if words.is_empty() { Ok(()) } else { Err(damaged()) }
    }

    /// Whether SIGTRAP has ended a child of the process that wrote `file`. A death test may have passed for that alone.
    pub fn shows_a_death_by_sigtrap(file: &[u8]) -> bool {
        file.starts_with(&CHILD_DIED_OF_SIGTRAP.to_le_bytes())
    }
}
