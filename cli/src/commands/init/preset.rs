//! Takes the definitions and the variables of a configure preset.

use std::process::{Command, Stdio};

use bstr::ByteSlice;
use forge_engine::{Blame, Problem};

use super::choices::Choices;
use super::variables::Variables;
use crate::settings::Settings;

/// CMake expands the preset in the user's own shell, whose variables it may name. `-N` runs nothing of the project.
pub fn apply(name: &str, settings: &Settings, choices: &mut Choices, variables: &mut Variables) -> Result<(), Problem> {
    // CMake would make the preset's build folder.
    let scratch = tempfile::tempdir()?;
    let mut cmake = Command::new("cmake");
    cmake.current_dir(settings.root.join(&settings.folder).as_path()).stdin(Stdio::null());
    cmake.arg(format!("--preset={name}")).arg("-N").arg("-B").arg(scratch.path());
    let output = cmake
        .output()
        .map_err(|error| Problem::new(Blame::Machine, format!("cannot run cmake: {error}")).hint("install it"))?;
    if !output.status.success() {
        let message = format!("CMake cannot use the preset `{name}`:\n{}", output.stderr.trim().as_bstr());
        return Err(Problem::new(Blame::Action, message).hint("`cmake --list-presets` lists them"));
    }

    // CMake prints a heading for each kind, and under it lines such as `  NAME:BOOL="ON"`.
    let mut is_environment = false;
    for line in output.stdout.to_str_lossy().lines() {
        if line.starts_with("Preset ") {
            is_environment = line.contains("environment");
        }
        let Some(setting) = line.strip_prefix("  ").and_then(|line| line.strip_suffix('"')) else { continue };
        let Some((name, value)) = setting.split_once("=\"") else { continue };
        if is_environment {
            variables.set(name, value);
        } else {
            let (name, kind) = name.split_once(':').unwrap_or((name, ""));
            choices.define(name, kind, value);
        }
    }
    Ok(())
}
