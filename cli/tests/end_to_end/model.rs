//! Whatever is done to a random project and its cache, forge gives what a plain clean build gives.
//!
//! FORGE_MODEL_SEEDS, such as `2..20`, and FORGE_MODEL_STEPS make a longer run.

use std::time::Duration;

use crate::damage::{files_of_the_cache, harm, kill_a_build};
use crate::random::Dice;
use crate::workspace::{Workspace, sandboxes};

const HEADERS: [&str; 6] = ["first/a.h", "first/b.h", "second/a.h", "second/b.h", "src/a.h", "first/sub/a.h"];
const SOURCES: [&str; 4] = ["src/p.c", "src/q.c", "src/r.c", "src/sub/p.c"];
const DATA: [&str; 6] = ["data/a", "data/b", "data/c", "data/sub/a", "data/sub/b", "data/sub"];
/// Each learns something else of the data, and none declares what.
const PROBES: [&str; 8] = [
    "cat data/a",
    "cat data/sub/a data/b",
    "ls data data/sub",
    "test -x data/b; echo $?",
    "readlink data/c",
    "stat -L -c %F data/sub; test -f data/c && wc -c < data/c",
    "find data -type f | sort | xargs -r cat",
    "test -e data/sub/b; echo $?",
];
/// The steps of the project `:steps`. Each prints to the file `NUMBER.log`, and none declares what it uses. `$1` is the
/// workspace.
const STEPS: [&str; 12] = [
    "git -C \"$1\" describe --always --dirty",
    "git -C \"$1\" status --short data; git -C \"$1\" ls-files -s data",
    "make -s -C \"$1/vendor\"; cat \"$1/vendor/out\"",
    "cp -p \"$1/data/b\" copy; stat -c %a copy",
    "mkdir -p made; touch made/key; chmod 600 made/key; chmod 750 made",
    "stat -c '%a %n' copy made made/*",
    "echo first > one; ln -f one two",
    "echo second >> one; cat two",
    "ln -sfn \"$1/vendor\" link; echo through > link/through",
    "cat \"$1/vendor/through\"; ls link/",
    "echo line >> shared; cat shared",
    "cmake -E rename made moved; ls moved",
];

struct Model {
    dice: Dice,
    workspace: Workspace,
    /// The command of each genrule, in order.
    commands: Vec<String>,
    saved: usize,
    story: Vec<String>,
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        let lists = format!(
            r#"include_directories({} ${{CMAKE_BINARY_DIR}} fallback)
            file(GLOB_RECURSE sources src/*.c)
            set(value 0)
            if(EXISTS ${{CMAKE_SOURCE_DIR}}/{})
              set(value 1)
            endif()
            add_custom_command(OUTPUT made.h COMMAND sh ${{CMAKE_SOURCE_DIR}}/make.sh ${{CMAKE_SOURCE_DIR}} > made.h)
            add_library(parts {} ${{sources}} empty.c made.h)
            add_executable(app main.c)
            target_compile_definitions(app PRIVATE VALUE=${{value}})
            target_link_libraries(app -Wl,--no-as-needed,--whole-archive parts -Wl,--no-whole-archive)"#,
            dice.pick(&["first second", "second first", "first/sub second first"]),
            dice.pick(&DATA),
            ["STATIC", "SHARED"][seed as usize % 2],
        );
        let make =
            format!("cd \"$1\"; echo \"#define MADE $( ({}) 2>/dev/null | cksum | cut -c1-4)\"", dice.pick(&PROBES));
        let main = "#include \"made.h\"\nint printf(const char *, ...);\nint main(void) { printf(\"%d %d\\n\", MADE, VALUE); }";
        let files = [("make.sh", &*make), ("main.c", main), ("empty.c", "int empty;"), ("data/kept", "")];
        let workspace = Workspace::c_project(&lists, &files);
        workspace.write("fallback/a.h", "#define A 0");
        workspace.write("fallback/b.h", "#define B 0");
        let mut commands = Vec::new();
        for number in 0..3 + dice.below(3) {
            let earlier = (number > 0 && dice.below(2) == 0).then(|| dice.below(number));
            let command = format!("(set +e; {}; true) 2>/dev/null", dice.pick(&PROBES));
            let (source, start) =
                earlier.map_or_else(Default::default, |n| (format!("':g{n}'"), format!("cat $(location :g{n}); ")));
            let rule = format!(
                "genrule(name = 'g{number}', srcs = ['data', {source}], outs = ['o'], cmd = '({start}{}) > $@')\n",
                command.replace('$', "$$")
            );
            workspace.append("BUILD.forge", &rule);
            commands.push(earlier.map(|n| format!("{}; ", commands[n])).unwrap_or_default() + &command);
        }
        let story = vec![format!("# seed {seed}"), add_steps(&workspace, &mut dice)];
        let mut model = Self { dice, workspace, commands, saved: 0, story };
        (0..12).for_each(|_| model.edit(0));
        model.workspace.commit();
        model
    }

    /// What is in the way of an edit makes it do less, which is as good an edit.
    fn run(&mut self, script: String) {
        self.workspace.shell(&format!("({script}) 2>/dev/null || true"));
        self.story.push(script);
    }

    fn edit(&mut self, way: usize) {
        let (group, value) = (self.dice.pick(&[&HEADERS[..], &SOURCES, &DATA, &DATA]), self.dice.below(3));
        let (path, other) = (self.dice.pick(group), self.dice.pick(group));
        let text = match path.rsplit_once('.') {
            Some((_, "h")) => format!("#undef {0}\n#define {0} {value}", if path.ends_with("a.h") { 'A' } else { 'B' }),
            Some(_) => format!(
                "#include \"a.h\"\n#include <b.h>\nint printf(const char *, ...);\n\
                 __attribute__((constructor)) static void f(void) {{ printf(\"%s {value} %d %d\\n\", \"{path}\", A, B); }}"
            ),
            None => value.to_string(),
        };
        let (clear, write) =
            (format!("rm -rf {path}; mkdir -p $(dirname {path})"), format!("printf '%s\\n' '{text}' > {path}"));
        let script = match way {
            0 => format!("{clear}; {write}"),
            1 => format!("touch -r {path} ../time; {write}; touch -r ../time {path}"),
            2 => format!("rm -r {path}"),
            3 => format!("mv -T {other} {path}"),
            // `ln -r` never ends on some loops of links.
            4 => format!("{clear}; timeout 5 ln -sr {other} {path}"),
            5 => format!("test -f {path} && if [ -x {path} ]; then chmod -x {path}; else chmod +x {path}; fi"),
            6 => format!("{write}; touch -d 1999-01-01 {path}"),
            7 => format!("test -f {path} && chmod {} {path}", self.dice.pick(&["600", "700", "644"])),
            8 => "git add -A; git -c user.name=t -c user.email=t@localhost commit -qm .".into(),
            // The times are far apart, since a real checkout's need not tell two quick edits apart.
            9 => {
                let file = self.dice.pick(&["vendor/in", "vendor/out"]);
                format!("echo {file} {value} > {file}; touch -d '{} hours ago' {file}", 1 + self.dice.below(40))
            }
            11 => {
                let (old, new) = (self.dice.below(3), self.dice.below(9));
                format!(
                    "sed -i 's/ {old}\\b/ {new}/' $(find first second src -type f | sort | sed -n {}~2p)",
                    1 + value % 2
                )
            }
            _ => {
                let then = self.dice.below(self.saved.max(1));
                format!("test -d ../saved/{then} && rm -rf first second src data && cp -a ../saved/{then}/* .")
            }
        };
        self.run(script);
    }

    fn flags(&mut self) -> String {
        format!("build -k -j {} --sandbox {}", self.dice.pick(&[1, 2, 3, 8]), self.dice.pick(&sandboxes()))
    }

    fn step(&mut self) {
        // The kept results outlast only edits to the content of files, so half of the steps have no others.
        let keeps_results = self.dice.below(2) == 0;
        for _ in 0..1 + self.dice.below(3) {
            let way = if keeps_results { self.dice.pick(&[11, 11, 8]) } else { self.dice.below(11) };
            self.edit(way);
        }
        self.workspace.shell(&format!(
            "mkdir -p first second src ../saved/{0}; cp -a first second src data ../saved/{0}",
            self.saved
        ));
        self.saved += 1;
        if self.dice.below(3) == 0 {
            let (flags, after) = (self.flags(), Duration::from_millis(self.dice.below(1500) as u64));
            kill_a_build(&self.workspace, &flags, after);
            crate::servers::wait_until(|| self.workspace.leftovers().is_empty());
            self.story.push(format!("# killed {flags} after {after:?}"));
        }
        let files = Vec::from_iter(
            files_of_the_cache(&self.workspace).into_iter().filter(|it| !it.to_string_lossy().contains("/scratch/")),
        );
        for _ in (0..self.dice.pick(&[0, 0, 2, 10])).take_while(|_| !files.is_empty()) {
            let (file, way) = (self.dice.pick(&files), self.dice.below(3));
            harm(&file, way, &mut self.dice);
            self.story.push(format!("# harmed {} in way {way}", file.display()));
        }
        self.compare();
    }

    fn compare(&mut self) {
        let flags = self.flags();
        let (outcome, workspace) = (self.workspace.forge(&flags), &self.workspace);
        self.story.push(format!("forge {flags}"));
        let story = format!("{}\n{}", self.story.join("\n"), outcome.stderr);
        let plain = workspace.shell(
            "rm -rf ../plain; mkdir ../plain; cd ../plain
            if (cmake -G Ninja -DCMAKE_C_COMPILER_FORCED=ON -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON ../my* && ninja) >/dev/null 2>&1; then ./app | sort; else echo fails; fi",
        );
        assert_eq!(
            workspace.shell("if [ -e forge-out/app ]; then forge-out/app/app | sort; else echo fails; fi"),
            plain,
            "{story}"
        );
        assert_eq!(outcome.summary["exit"], u8::from(plain == "fails\n"), "{story}");
        if plain != "fails\n" {
            // Ninja has really linked the program, where forge may have skipped that.
            assert_eq!(
                workspace.shell("cksum < forge-out/app/app"),
                workspace.shell("cksum < ../plain/app"),
                "{story}"
            );
            self.compare_with_a_full_lookup(&flags, &story);
        }
        let plain = workspace.shell(
            "rm -rf ../plain ../copy; cp -a . ../copy; umask 022
            (cmake -G Ninja -S ../copy/steps -B ../plain && ninja -j1 -C ../plain) >&2; cd ../plain; tail *.log",
        );
        assert_eq!(workspace.shell("cd forge-out/logs; tail *.log"), plain, "{story}");
        for (number, command) in self.commands.iter().enumerate() {
            let plain = workspace.shell(command);
            assert_eq!(workspace.read(&format!("forge-out/g{number}/o")), plain, "g{number}: {command}\n{story}");
        }
    }

    /// Builds again without what the last build has kept, which is then put back.
    fn compare_with_a_full_lookup(&self, flags: &str, story: &str) {
        let outputs = || self.workspace.shell("find forge-out/app -type f | sort | xargs cksum");
        let before = outputs();
        let snapshots = self.workspace.cache.join("v1/snapshots");
        let aside = self.workspace.home.path().join("snapshots");
        std::fs::rename(&snapshots, &aside).unwrap();
        self.workspace.forge(flags).exits(0);
        assert_eq!(outputs(), before, "{story}");
        std::fs::remove_dir_all(&snapshots).unwrap();
        std::fs::rename(&aside, &snapshots).unwrap();
    }
}

/// Adds a project of random [`STEPS`], with dependencies between only some of them. Gives its text.
fn add_steps(workspace: &Workspace, dice: &mut Dice) -> String {
    let mut lists = String::from("cmake_minimum_required(VERSION 3.20)\nproject(steps NONE)\n");
    for number in 0..8 {
        let step = dice.pick(&STEPS);
        workspace.write(&format!("steps/{number}.sh"), &format!("({step}) > {number}.log 2>/dev/null; true"));
        let command = format!("sh ${{CMAKE_SOURCE_DIR}}/{number}.sh ${{CMAKE_SOURCE_DIR}}/..");
        lists += &format!("add_custom_target(s{number} ALL COMMAND {command}) # {step}\n");
        if number > 0 && dice.below(3) == 0 {
            lists += &format!("add_dependencies(s{} s{number})\n", dice.below(number));
        }
    }
    workspace.write("steps/CMakeLists.txt", &lists);
    workspace.write("vendor/Makefile", "out: in\n\tcp in out\n");
    workspace.write("vendor/in", "first\n");
    workspace.write(".gitignore", "/vendor/out\n");
    workspace.append("BUILD.forge", "cmake_project(name = 'steps', src = 'steps')\n");
    workspace
        .append("BUILD.forge", "cmake_target(name = 'logs', project = ':steps', target = 'all', outs = ['*.log'])\n");
    lists
}

#[test]
fn after_any_step_the_result_is_that_of_a_plain_clean_build() {
    let setting = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let seeds = Vec::from_iter(setting("FORGE_MODEL_SEEDS", "0..2").split("..").map(|end| end.parse::<u64>().unwrap()));
    for seed in seeds[0]..seeds[1] {
        let mut model = Model::new(seed);
        (0..setting("FORGE_MODEL_STEPS", "10").parse().unwrap()).for_each(|_: u32| model.step());
    }
}
