//! The programs that the build will start by name, and the part of the user's PATH that it needs.

use std::collections::BTreeSet;
use std::io::Read;

use bstr::{BString, ByteSlice};
use forge_engine::{Problem, RealPath, Toolchain, View, ViewPath};
use forge_sandbox::Content;

use super::build_file::BuildFile;
use super::scripts::Script;
use super::trial::{Run, Trial, TrialRunner};
use super::usage::Usage;
use crate::report::Report;

/// forge starts these itself.
const ALWAYS_STARTED: [&str; 2] = ["cmake", "ctest"];
/// After one of these words, a shell takes the next for a program.
const BEFORE_A_PROGRAM: [&str; 8] = ["&&", "||", "|", ";", "(", "env", "exec", "-c"];
const LONGEST_FIRST_LINE: u64 = 256;
const ASK_FOR_VERSIONS: &str =
    r#"for program; do /usr/bin/timeout 10 "$program" --version < /dev/null > /dev/null 2>&1; done; exit 0"#;

/// The programs that the commands and the tests of the build start, as the PATH of `file` finds them.
pub fn started_by_the_build(trial: &Trial, file: &BuildFile, scripts: &[Script]) -> BTreeSet<ViewPath> {
    let mut words = BTreeSet::from(ALWAYS_STARTED.map(str::to_owned));
    for (_, text) in &trial.build_files {
        for line in text.lines().map(str::trim) {
            if let Some(command) = line.strip_prefix("COMMAND = ") {
                add_programs_of(command, &mut words);
            } else if let Some(test) = line.strip_prefix("add_test(")
                && let Some(name_end) = test.find(" \"")
            {
                add_programs_of(test[name_end..].trim_end_matches(')'), &mut words);
            }
        }
    }
    let is_a_name = |word: &&str| !word.is_empty() && !word.contains('/');
    words.extend(scripts.iter().flat_map(Script::shell_words).filter(is_a_name).map(str::to_owned));
    let path = Vec::from_iter(file.variables.get("PATH").into_iter().flat_map(|path| path.split(':')));
    let mut programs = BTreeSet::new();
    for word in words {
        let program = if word.starts_with('/') { Some(ViewPath::new(&word)) } else { find(&word, &path, trial) };
        let Some(program) = program else { continue };
        if let Some(interpreter) = interpreter_by_name(&program, trial) {
            programs.extend(find(&interpreter, &path, trial));
        }
        programs.insert(program);
    }
    programs
}

fn add_programs_of(command: &str, programs: &mut BTreeSet<String>) {
    let mut is_a_program = true;
    for word in shlex::split(command).unwrap_or_default() {
        let is_an_assignment = word.contains('=') && !word.contains(' ');
        if is_a_program && is_an_assignment {
            continue;
        }
        if is_a_program {
            // The word after `sh -c` is a whole command.
            if word.contains(' ') && word.len() < command.len() {
                add_programs_of(&word, programs);
            }
            programs.insert(word.clone());
        }
        is_a_program = BEFORE_A_PROGRAM.contains(&word.as_str());
    }
}

/// What a shell with this `path` would start for `name`.
fn find(name: &str, path: &[&str], trial: &Trial) -> Option<ViewPath> {
    if name.contains('/') {
        return None;
    }
    let is_a_file =
        |program: &ViewPath| matches!(trial.view.resolve(program), Ok(Some(real)) if trial.has_a_file_at(&real));
    path.iter().map(|folder| ViewPath::new(folder).join(name)).find(is_a_file)
}

/// The `NAME` of a script that starts with `#!/usr/bin/env NAME`.
fn interpreter_by_name(script: &ViewPath, trial: &Trial) -> Option<String> {
    let script = trial.view.resolve(script).ok()?.filter(|script| trial.has_a_file_at(script))?;
    let mut start = Vec::new();
    match trial.view.open(&script).ok()? {
        Content::File(file) => _ = file.take(LONGEST_FIRST_LINE).read_to_end(&mut start).ok()?,
        Content::Bytes(bytes) => start = bytes.to_vec(),
    }
    let mut words = start.lines().next()?.strip_prefix(b"#!")?.to_str().ok()?.split_whitespace();
    if !words.next()?.ends_with("/env") {
        return None;
    }
    words.find(|word| !word.starts_with('-')).map(str::to_owned)
}

/// Starts each of `programs` in the sandbox, to see what it needs: its interpreter, its libraries, or the real program
/// behind a wrapper. Configure may have found a program without ever starting it.
pub fn start_each(
    programs: &BTreeSet<RealPath>,
    file: &BuildFile,
    runner: &TrialRunner,
    report: &mut Report,
) -> Result<Option<Run>, Problem> {
    if programs.is_empty() {
        return Ok(None);
    }
    runner.run(Some(file), report, |action| {
        action.arguments = ["/bin/sh", "-c", ASK_FOR_VERSIONS, "sh"].map(BString::from).into();
        action.arguments.extend(programs.iter().map(|program| BString::from(program.as_bytes())));
    })
}

/// The folders of the user's PATH that the build needs, in their order. None, if every action's own PATH will do.
pub fn path_for_the_build<'a>(folders: &[&'a str], usage: &Usage) -> Vec<&'a str> {
    let plain_toolchain = Toolchain::default();
    let standard = Vec::from_iter(plain_toolchain.variable("PATH").unwrap_or_default().split(':'));
    let mut kept = Vec::new();
    for folder in folders {
        if !kept.contains(folder) && (standard.contains(folder) || usage.has_searched(folder)) {
            kept.push(*folder);
        }
    }
    let has_only_standard_folders = kept.iter().all(|folder| standard.contains(folder));
    let first_on = |path: &[&str], name: &[u8]| {
        path.iter().find_map(|folder| RealPath::new(folder).join(name).as_path().canonicalize().ok())
    };
    // The order of the standard folders matters only for a program that two of them have.
    let finds_the_same = usage.program_names().all(|name| match first_on(&kept, name) {
        Some(program) => first_on(&standard, name) == Some(program),
        None => true,
    });
    if has_only_standard_folders && finds_the_same { Vec::new() } else { kept }
}
