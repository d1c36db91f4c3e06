//! `forge init`: configures the project once in the sandbox, and describes what CMake's file API reports.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::Write as _;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::{DigestFunction, Store};
use forge_engine::{
    Action, ActionView, Blame, Event, GraphContext, Info, Problem, RealPath, Show, Sources, View, ViewPath, Workspace,
    World,
};
use serde_json::Value;

use crate::arguments::{CacheFolderFlag, InitFlags};
use crate::driver::run_one_action;
use crate::report::Report;
use crate::settings::Settings;

const API: &str = "/forge/build/.cmake/api/v1";
const MOST_TARGETS: usize = 8;
const OWN_NAMES: [&str; 4] = ["build", "install", "test", "all"];

/// What the BUILD file gives CMake.
#[derive(Default)]
struct Configuration {
    defines: BTreeMap<String, String>,
    environment: BTreeMap<String, String>,
}

pub fn init(flags: &InitFlags, cache_folder: &CacheFolderFlag, settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    let outcome = describe(&flags.defines, flags.preset.as_deref(), cache_folder, settings, &mut report);
    report.close(None, outcome)
}

fn describe(
    defines: &[(String, String)],
    preset: Option<&str>,
    cache_folder: &CacheFolderFlag,
    settings: &Settings,
    report: &mut Report,
) -> Result<(), Problem> {
    let (here, source) = (settings.root.join(&settings.folder), ViewPath::sources().join(&settings.folder).to_string());
    if here.join("BUILD.forge").as_path().symlink_metadata().is_ok() {
        return Err(Problem::input("there is a BUILD.forge here already").hint("move it away to get a new one"));
    } else if !here.join("CMakeLists.txt").as_path().is_file() {
        return Err(Problem::input(format!("{here} has no CMakeLists.txt"))
            .hint("run this in the top folder of a CMake project"));
    }
    let old_builds = build_folders(&here)?;
    let excluded = settings.excluded.iter().cloned().chain(old_builds.iter().map(|name| here.join(name))).collect();
    let store = Arc::new(Store::open(settings.cache_directory(cache_folder)?, DigestFunction::Blake3)?);
    let world = World::new(store, Workspace::new(settings.root.clone(), excluded));
    let cmake = |name: &str, words: &[&str]| {
        let info = Info { target: format!("//{}:build", settings.folder), kind: "configure".into(), name: name.into() };
        let arguments = ["cmake", "-S", &source].iter().chain(words).map(|word| (*word).into()).collect();
        Action {
            show: Show::Never,
            exact_sizes: true,
            conventions: &forge_rules::TOOL_CONVENTIONS,
            ..Action::new(info, arguments)
        }
    };

    let mut configuration = Configuration::default();
    if let Some(preset) = preset {
        let action = cmake(preset, &["--preset", preset, "-N"]);
        let Some(printed) =
            run_one_action(&world, action, settings, &mut |it| report.take(it), |context, node| context.output(node))?
        else {
            return Ok(());
        };
        configuration = of_preset(&printed.to_str_lossy());
    }
    configuration.defines.extend(
        defines
            .iter()
            .map(|(name, value)| (without_type(name), value.replace(&settings.root.to_string(), "/forge/src"))),
    );
    let flags = Vec::from_iter(configuration.defines.iter().map(|(name, value)| format!("-D{name}={value}")));
    let mut action = cmake(
        ".",
        &Vec::from_iter(["-G", "Ninja", "-B", "/forge/build"].into_iter().chain(flags.iter().map(String::as_str))),
    );
    action.environment = Arc::new(configuration.environment.clone());
    action.files.push((ViewPath::new(API).join("query/codemodel-v2"), "".into()));
    let read = |context: &GraphContext<'_>, node| {
        build_file(&context.view_after(Some(node), Sources::Workspace), &configuration)
    };
    let Some((text, has_tests)) = run_one_action(&world, action, settings, &mut |it| report.take(it), read)? else {
        return Err(Problem::new(Blame::Action, "the project does not configure, so nothing was written")
            .hint("pass it `-D NAME=VALUE` or `--preset NAME`"));
    };

    let create = |path: RealPath, text: &str| {
        fs_err::OpenOptions::new().write(true).create_new(true).open(path.as_path())?.write_all(text.as_bytes())
    };
    if !settings.root.join("forge.toml").as_path().exists() {
        let exclusions =
            if old_builds.is_empty() { String::new() } else { format!("exclude = {}\n", Value::from(old_builds)) };
        create(
            settings.root.join("forge.toml"),
            &format!("# This file marks the top of the workspace.\n{exclusions}"),
        )?;
    }
    create(here.join("BUILD.forge"), &text)?;
    report.take(Event::Note(match has_tests {
        true => "wrote BUILD.forge; now try `forge test //...`".into(),
        false => {
            "wrote BUILD.forge; now try `forge build //...`. The project has no tests with these definitions.".into()
        }
    }));
    Ok(())
}

fn without_type(name: &str) -> String {
    name.split(':').next().unwrap_or(name).to_owned()
}

fn build_folders(top: &RealPath) -> Result<Vec<String>, Problem> {
    let folders = fs_err::read_dir(top.as_path())?.flatten().filter(|item| item.path().join("CMakeCache.txt").exists());
    Ok(BTreeSet::from_iter(folders.filter_map(|item| item.file_name().into_string().ok())).into_iter().collect())
}

/// `cmake -N` prints a heading for each kind, and lines such as `  NAME:BOOL="ON"`.
fn of_preset(printed: &str) -> Configuration {
    let (mut configuration, mut is_environment) = (Configuration::default(), false);
    for line in printed.lines() {
        is_environment = if line.starts_with("Preset ") { line.contains("environment") } else { is_environment };
        if let Some((name, value)) = line.strip_prefix("  ").and_then(|line| line.strip_suffix('"')?.split_once("=\""))
        {
            let kind = if is_environment { &mut configuration.environment } else { &mut configuration.defines };
            kind.insert(without_type(name), value.to_owned());
        }
    }
    // An action writes only under /forge, and `cmake_install` has a prefix of its own.
    configuration.defines.remove("CMAKE_INSTALL_PREFIX");
    configuration
}

/// Also says whether it has tests. A string of JSON is one of Starlark too.
fn build_file(view: &ActionView, configuration: &Configuration) -> Result<(String, bool), Problem> {
    let replies = ViewPath::new(API).join("reply");
    let reply = |name: &[u8]| {
        Ok::<Value, Problem>(
            serde_json::from_slice(&view.read(&replies.join(name))?.unwrap_or_default()).unwrap_or_default(),
        )
    };
    let model = view.list(&replies)?.into_iter().find(|(name, _)| name.starts_with(b"codemodel-v2"));
    let model = model.map(|(name, _)| reply(&name)).transpose()?.unwrap_or_default();
    let listed = |kind: &str| model["configurations"][0][kind].as_array().cloned().unwrap_or_default();
    let (mut text, mut defines) =
        (String::from("cmake_project(\n    name = \"build\",\n"), configuration.defines.clone());
    let build_type = defines.remove("CMAKE_BUILD_TYPE").unwrap_or_default();
    writeln!(text, "    build_type = param(\"build_type\", {}),", Value::from(build_type)).ok();
    for (attribute, entries) in
        [("defines", &defines), ("env", &configuration.environment)].into_iter().filter(|(_, it)| !it.is_empty())
    {
        let lines = entries
            .iter()
            .map(|(name, value)| format!("        {}: {},\n", Value::from(&**name), Value::from(&**value)));
        writeln!(text, "    {attribute} = {{\n{}    }},", String::from_iter(lines)).ok();
    }
    text += ")\n";

    let mut targets = BTreeSet::new();
    for target in listed("targets") {
        let target = reply(target["jsonFile"].as_str().unwrap_or_default().as_bytes())?;
        let (name, kind) = (target["name"].as_str().unwrap_or_default(), target["type"].as_str().unwrap_or_default());
        if ["EXECUTABLE", "SHARED_LIBRARY", "STATIC_LIBRARY", "MODULE_LIBRARY"].contains(&kind)
            && !OWN_NAMES.contains(&name)
        {
            targets.insert((target["install"].is_null(), name.contains("test"), name.to_owned()));
        }
    }
    if !targets.is_empty() {
        text +=
            "\n# To build or run one alone. They are `manual`, since `:build` builds all that CMake's `all` does.\n";
    }
    for (.., name) in targets.iter().take(MOST_TARGETS) {
        writeln!(text, "cmake_target(name = {}, project = \":build\", tags = [\"manual\"])", Value::from(&**name)).ok();
    }
    if let Some(more @ 1..) = targets.len().checked_sub(MOST_TARGETS) {
        writeln!(text, "# Add any of its {more} other targets in the same way.").ok();
    }
    if listed("directories").iter().any(|folder| folder["hasInstallRule"] == true) {
        text += "\ncmake_install(name = \"install\", project = \":build\", tags = [\"manual\"])\n";
    }
    let has_tests = view.look_up(&ViewPath::build().join("CTestTestfile.cmake"))?.is_some()
        && listed("directories").iter().any(|folder| {
            let file = ViewPath::build().join(folder["build"].as_str().unwrap_or_default()).join("CTestTestfile.cmake");
            view.read(&file).ok().flatten().is_some_and(|it| {
                it.lines().any(|line| line.trim().starts_with(b"add_test(") || line.starts_with(b"include("))
            })
        });
    Ok((text + if has_tests { "\nctest(name = \"test\", project = \":build\")\n" } else { "" }, has_tests))
}
