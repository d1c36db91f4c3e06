//! Builds that are killed, caches that are damaged, and builds that meet each other.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::random::Dice;
use crate::servers::wait_until;
use crate::workspace::{Workspace, sandboxes};

/// Two chains that join. The result is large enough for the stat cache, and the warning is a blob of its own.
const RULES: &str = "[genrule(name = n, srcs = ['in'], outs = ['o'], cmd = '(cat $<; echo %s) > $@; echo warning' % n) for n in 'ab'.elems()]
genrule(name = 'g', srcs = [':a', ':b', 'last'], outs = ['out'], cmd = '(cat $(SRCS); seq 9000) > $@')";

fn project() -> Workspace {
    Workspace::new(&[("BUILD.forge", RULES), ("in", ""), ("last", "")])
}

#[track_caller]
fn check(workspace: &Workspace) {
    let expected = format!("{0}a\n{0}b\n{1}1\n2\n", workspace.read("in"), workspace.read("last"));
    let made = workspace.made();
    assert!(made.starts_with(&expected) && made.ends_with("\n9000\n"), "{made:.100}");
}

pub fn kill_a_build(workspace: &Workspace, arguments: &str, after: Duration) -> bool {
    let mut forge = workspace.command(arguments).stderr(Stdio::null()).spawn().unwrap();
    std::thread::sleep(after);
    forge.kill().unwrap();
    forge.wait().unwrap().code().is_none()
}

pub fn files_of_the_cache(workspace: &Workspace) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(&workspace.cache).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}

/// Overwrites it in the middle, truncates it or deletes it.
pub fn harm(file: &Path, way: usize, dice: &mut Dice) {
    let Ok(mut bytes) = fs::read(file) else { return };
    let (start, length) = (dice.below(bytes.len().max(1)), 1 + dice.below(5000));
    match way {
        0 => bytes.iter_mut().skip(start).take(length).for_each(|byte| *byte = dice.below(256) as u8),
        1 => bytes.truncate(start),
        _ => return fs::remove_file(file).unwrap(),
    }
    fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    fs::write(file, bytes).unwrap();
}

#[test]
fn two_hundred_kills_at_random_moments_leave_the_cache_sound_and_nothing_running() {
    let (workspace, mut dice, mut kills, mut whole) = (project(), Dice::new(1), 0, Duration::ZERO);
    for round in 0.. {
        workspace.write("in", &format!("{round}\n"));
        if round % 40 == 0 {
            // Some of the kills fall on the making of a cache, and all on a build as slow as this machine is now.
            let started = Instant::now();
            check(&workspace);
            whole = started.elapsed();
            fs::remove_dir_all(&workspace.cache).unwrap();
        }
        let (arguments, moment) = (format!("build :g --sandbox {}", dice.pick(&sandboxes())), dice.below(1000) as u32);
        kills += usize::from(kill_a_build(&workspace, &arguments, whole * moment / 1000));
        if round % 10 == 9 || kills == 200 {
            wait_until(|| workspace.leftovers().is_empty());
            workspace.forge("cache verify").exits(0);
            check(&workspace);
        }
        if kills == 200 {
            break;
        }
    }
    workspace.write("in", "the end\n");
    check(&workspace);
    assert_eq!(fs::read_dir(workspace.cache.join("v1/scratch")).unwrap().count(), 0);
}

#[test]
fn the_next_build_recovers_from_any_harm_to_any_file_of_the_cache() {
    let (workspace, mut dice) = (project(), Dice::new(2));
    check(&workspace);
    workspace.shell("cp -a ../the*cache ../sound");
    let files = files_of_the_cache(&workspace);
    let index = files.iter().find(|file| file.ends_with("index.sqlite")).unwrap();
    // SQLite notices some damage and not other, so its file gets more turns.
    let turns = files.iter().flat_map(|file| [0, 1, 2].map(|way| (file, way))).chain([(index, 0); 30]);
    for (round, (file, way)) in turns.enumerate() {
        workspace.shell("rm -rf ../the*cache forge-out; cp -a ../sound '../the, cache'");
        harm(file, way, &mut dice);
        if round % 2 == 0 && !file.starts_with(workspace.cache.join("v1/snapshots")) {
            fs::remove_dir_all(workspace.cache.join("v1/snapshots")).unwrap();
        }
        workspace.write("last", ["", "edited\n"][dice.below(2)]);
        check(&workspace);
        workspace.forge("build :g").exits(0).ran(&[]);
    }
}

#[test]
fn four_builds_at_once_beside_a_gc_are_right_in_one_checkout_and_in_several() {
    let mut checkouts = [(); 4].map(|()| project());
    let cache = checkouts[0].cache.clone();
    checkouts.iter_mut().for_each(|checkout| checkout.cache.clone_from(&cache));
    let build = |checkout: &Workspace| {
        let output = checkout.command("build :g").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(checkout.read("forge-out/g/out").starts_with(&format!("{0}a\n{0}b\n", checkout.read("in"))));
    };
    for round in 0..8 {
        checkouts.iter().enumerate().for_each(|(n, checkout)| checkout.write("in", &format!("{}\n", (round + n) % 3)));
        std::thread::scope(|scope| {
            let builds = [0, 1, 2, 3].map(|n| &checkouts[n * (round % 2)]).map(|it| scope.spawn(move || build(it)));
            while !builds.iter().all(|build| build.is_finished()) {
                let output = checkouts[0].command("cache gc --max-size 0").output().unwrap();
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            }
        });
    }
    checkouts[0].forge("cache verify").exits(0);
    assert_eq!(checkouts[0].leftovers(), [""; 0]);
}
