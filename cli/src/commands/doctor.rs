//! `forge doctor`: what this machine can do, and the cure for what it cannot.

use std::sync::Arc;

use console::style;
use forge_cache::Store;
use forge_engine::{Action, Blame, Event, Info, Observer, Problem, World};
use forge_gpu::Gpus;
use forge_remote::Farm;
use forge_rules::problem_of;
use forge_toolchains::Client;
use indicatif::HumanBytes;

use super::answer;
use crate::arguments::Common;
use crate::caches::Caches;
use crate::driver::run_one_action;
use crate::exit_status::exit_status;
use crate::settings::Settings;

const LEAST_FREE_SPACE: u64 = 2 << 30;

/// A finding, and whether its failure stops builds.
type Check = (String, Result<String, Problem>, bool);

pub fn doctor(common: &Common, settings: &Settings) -> u8 {
    let opened = Caches::new(settings, common).and_then(|caches| Ok((caches.open()?, caches)));
    let store = opened.as_ref().map(|(store, _)| store).map_err(Problem::clone);
    let mut checks: Vec<Check> = vec![("cache".into(), store.and_then(|store| disk(store, settings)), true)];
    if let Ok((store, caches)) = &opened {
        let sandbox = in_sandbox(store, settings, "true").map(|(_, observer)| match observer {
            Some(Observer::Fuse) => "`fuse`, with namespaces, FUSE and an overlay".into(),
            Some(Observer::Rewrite) => {
                "`rewrite`, with ptrace alone. With user namespaces, the others are quicker and can run a debugger"
                    .into()
            }
            _ => "`trace`, with namespaces and ptrace. With /dev/fuse, `fuse` is quicker".into(),
        });
        let tools = sandbox.is_ok().then(|| {
            let found = in_sandbox(
                store,
                settings,
                "cmake --version | head -1; printf 'ninja '; ninja --version; c++ --version | head -1",
            );
            let cure = "install cmake, ninja-build and g++, or pin a toolchain that has them";
            found.map(|(versions, _)| versions).map_err(|_| {
                Problem::new(Blame::Machine, "CMake, Ninja or a C++ compiler is not under /usr or /opt").hint(cure)
            })
        });
        checks.push(("sandbox".into(), sandbox, true));
        checks.extend(tools.map(|tools| ("host toolchain".into(), tools, false)));
        checks.push(("remote cache".into(), remote(caches, store, common), true));
        checks.extend(caches.farm.as_ref().map(|it| ("farm".into(), farm(it, store), true)));
    }
    let cards = Gpus::new(&settings.gpu).survey();
    checks.extend(
        cards.is_empty().then(|| ("GPU".into(), Ok("none, so tests that need one will not run here".into()), false)),
    );
    let sick =
        |why| Problem::new(Blame::Machine, why).hint("reset the card, and check that you may open its device files");
    let has_a_card = cards.iter().any(Result::is_ok);
    checks.extend(cards.into_iter().map(|card| ("GPU".into(), card.map_err(sick), true)));
    if has_a_card {
        let pointer = "none was run here; `scripts/gpu-check` in forge's source runs one through forge";
        checks.push(("GPU kernels".into(), Ok(pointer.into()), false));
    }
    if !common.offline {
        let mirrors = Client::new(settings.site.clone(), false).survey();
        checks.extend(mirrors.map(|(kind, host)| (format!("{kind} mirror"), host.map_err(problem_of), false)));
    }
    let mut blames = Vec::new();
    for (subject, finding, is_needed) in checks {
        match finding {
            Ok(text) => answer(format_args!("{}      {subject}: {text}", style("ok").green())),
            Err(Problem { blame, message, hints, .. }) => {
                answer(format_args!(
                    "{} {subject}: {message}",
                    if is_needed { style("FAILED ").red() } else { style("warning").yellow() }
                ));
                hints.iter().for_each(|hint| answer(format_args!("        cure: {hint}")));
                blames.extend(is_needed.then_some(if blame == Blame::Input { blame } else { Blame::Machine }));
            }
        }
    }
    exit_status(&blames)
}

fn disk(store: &Store, settings: &Settings) -> Result<String, Problem> {
    let disk = nix::sys::statvfs::statvfs(store.directory()).map_err(std::io::Error::from)?;
    let free = disk.blocks_available() * disk.fragment_size();
    let text = format!(
        "{} has {} free, and may hold {}",
        store.directory().display(),
        HumanBytes(free),
        HumanBytes(settings.cache_size)
    );
    let full = |text| {
        Problem::new(Blame::Machine, text).hint("run `forge cache gc --max-size SIZE`, or move it with `cache_dir`")
    };
    if free < LEAST_FREE_SPACE { Err(full(text)) } else { Ok(text) }
}

fn in_sandbox(store: &Arc<Store>, settings: &Settings, script: &str) -> Result<(String, Option<Observer>), Problem> {
    let info = Info { target: "doctor".into(), kind: "check".into(), name: String::new() };
    let action = Action {
        cacheable: false,
        ..Action::new(info, ["/bin/bash", "-eo", "pipefail", "-c", script].map(Into::into).into())
    };
    let (mut first, mut observer, world) = (None, None, World::new(store.clone(), settings.workspace()));
    let said = run_one_action(
        &world,
        action,
        settings,
        &mut |event| match event {
            Event::Problem(problem) => _ = first.get_or_insert(problem),
            Event::Finished(finished) => observer = finished.metadata.observer,
            _ => {}
        },
        |context, node| context.output(node),
    )?;
    let said = said.ok_or_else(|| {
        first.unwrap_or_else(|| Problem::new(Blame::Machine, "Bash does not run in it").hint("install bash"))
    })?;
    Ok((String::from_utf8_lossy(&said).trim().replace('\n', ", "), observer))
}

fn farm(farm: &Farm, store: &Store) -> Result<String, Problem> {
    let address = &farm.remote.options.address;
    farm.try_out(store).map(|()| format!("{address} runs commands")).map_err(|why| {
        Problem::new(Blame::Machine, format!("{address} cannot be used: {why}"))
            .hint("check its address, that its server runs, and your token: see docs/farm.md in forge's source")
    })
}

fn remote(caches: &Caches<'_>, store: &Store, common: &Common) -> Result<String, Problem> {
    let Some(remote) = &caches.remote else { return Ok("none is set".into()) };
    remote.try_out(store.function, &common.cache_namespace.clone().unwrap_or_default())?;
    match remote.take_warning() {
        Some(warning) => Err(Problem::new(Blame::Machine, warning.trim_end_matches("; the build goes on")).hint(
            "check its address, that its server runs, and your token: see docs/shared-cache.md in forge's source",
        )),
        None => Ok(format!("{} can be read, with {} digests", remote.options.address, store.function.name())),
    }
}
