//! `pytest`, both Debian's and a later one, which collects in another way.

use crate::servers::PEERS;
use crate::workspace::Workspace;

fn each_version(attributes: &str, files: &[(&str, &str)], check: impl Fn(&Workspace)) {
    for is_later in [false, true] {
        let workspace = Workspace::new(files);
        let later = PEERS.join("../pytest").canonicalize().unwrap();
        let toolchain = if is_later {
            format!("paths = ['{0}'], env = {{'PYTHONPATH': '{0}'}}", later.display())
        } else {
            String::new()
        };
        let rules = format!(
            "host_toolchain(name = 'python', {toolchain})\npytest(name = 't', toolchain = ':python', {attributes})\n"
        );
        workspace.write("BUILD.forge", &rules);
        check(&workspace);
    }
}

const KINDS: &str = "import os, pytest
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_crashes(): os.abort()
@pytest.mark.skip(reason='no card')
def test_skipped(): pass
@pytest.mark.xfail
def test_expected(): assert False
@pytest.fixture
def broken():
    yield
    raise RuntimeError
def test_teardown(broken): pass
class TestClass:
    @pytest.mark.parametrize('word', ['a::b', 'c d'])
    def test_word(self, word): assert word == 'c d'
";

#[test]
fn every_case_has_its_verdict_past_a_crash_and_a_collection_error() {
    let files = [
        ("tests/test_kinds.py", KINDS),
        ("tests/test_broken.py", "import no_such_module"),
        ("tests/deep/other_test.py", "import pytest\npytest.importorskip('no_such_module')"),
        ("pytest.ini", "[pytest]\naddopts = -n auto"),
        ("tests/helper.py", "def test_no_test_file(): assert False"),
    ];
    each_version("srcs = ['tests']", &files, |workspace| {
        for _ in 0..2 {
            workspace.forge("test").exits(3).says("no_such_module").says("assert (1 + 1) == 3").judges(&[
                ("tests.deep.other_test.collection", "skipped"),
                ("tests.test_broken.collection", "failed"),
                ("tests.test_kinds.TestClass.test_word[a::b]", "failed"),
                ("tests.test_kinds.TestClass.test_word[c d]", "passed"),
                ("tests.test_kinds.test_crashes", "failed"),
                ("tests.test_kinds.test_expected", "skipped"),
                ("tests.test_kinds.test_fails", "failed"),
                ("tests.test_kinds.test_passes", "passed"),
                ("tests.test_kinds.test_skipped", "skipped"),
                ("tests.test_kinds.test_teardown", "failed"),
            ]);
        }
        workspace.shell("rm -r tests/test_broken.py tests/deep");
        let outcome = workspace.forge("test --test-filter 'passes or fails'");
        workspace
            .forge(outcome.exits(3).cases([1, 1, 0, 0]).after("to reproduce: forge "))
            .exits(3)
            .cases([0, 1, 0, 0]);
        workspace.forge("test --test-filter tests/test_kinds.py::TestClass").exits(3).cases([1, 1, 0, 0]);
    });
}

#[test]
fn a_shard_reruns_only_for_what_it_imported() {
    let names = Vec::from_iter((0..8).map(|number| format!("tests/test_{number}.py")));
    let mut files = Vec::from_iter(names.iter().map(|name| (name.as_str(), "def test(word): assert word\n")));
    files.extend([
        ("tests/conftest.py", "import pytest\n@pytest.fixture\ndef word(): return 'a'\n"),
        ("tests/test_user.py", "import helper, library.part\ndef test(): assert helper.GOOD\n"),
        ("tests/helper.py", "GOOD = True\n"),
        ("library/part.py", ""),
    ]);
    each_version("srcs = glob(['tests/test_*.py']), shards = 3", &files, |workspace| {
        let ran = |status| workspace.forge("test").exits(status).summary["ran"].as_array().unwrap().len();
        assert_eq!([ran(0), ran(0)], [3, 0]);
        for (file, text, status, shards) in [
            ("tests/test_3.py", "def test_more(): pass\n", 0, 1),
            ("tests/test_new.py", "def test(): pass\n", 0, 1),
            ("library/part.py", "edited = 1\n", 0, 1),
            ("tests/conftest.py", "import pytest\n@pytest.fixture\ndef word(): return 'b'\n", 0, 3),
            ("tests/helper/__init__.py", "GOOD = False\n", 3, 1),
        ] {
            workspace.write(file, text);
            assert_eq!(ran(status), shards, "{file}");
        }
    });
}

#[test]
fn only_failed_cases_are_retried_and_no_early_end_is_a_pass() {
    let flaky = "import pathlib\ndef count(name):\n    with open('/state/' + name, 'a+') as file: file.write('.'); return file.tell()\n\
        def test_flaky(): assert count('a') == 2\ndef test_once(): assert count('b') == 1\n";
    each_version(
        "srcs = ['test_a.py'], retries = 1, caches = {'state': '/state'}",
        &[("test_a.py", flaky)],
        |workspace| {
            workspace.forge("test").exits(0).judges(&[("test_a.test_flaky", "flaky"), ("test_a.test_once", "passed")]);
            for text in [
                "import os\nos._exit(0)",
                "import os\ndef test(): os._exit(0)",
                "import pytest\ndef test(): pytest.exit('done', returncode=0)",
                "import atexit, os\natexit.register(os.abort)\ndef test(): pass",
            ] {
                workspace.write("test_a.py", text);
                workspace.forge("test").exits(3);
            }
            workspace.write("test_a.py", "");
            workspace.forge("test").exits(4).says("holds no case");
        },
    );
}

#[test]
fn a_test_loads_a_library_that_forge_built() {
    let test = "import ctypes, os\ndef test(): assert ctypes.CDLL(os.environ['LIBRARY']).answer() == 42";
    let workspace = Workspace::c_project(
        "add_library(app SHARED a.c)",
        &[("a.c", "int answer() { return 42; }"), ("test_a.py", test)],
    );
    workspace.append(
        "BUILD.forge",
        "pytest(name = 't', srcs = ['test_a.py'], data = [':app'], env = {'LIBRARY': '$(location :app)'})",
    );
    workspace.forge("test :t").exits(0).cases([1, 0, 0, 0]);
    workspace.forge("coverage :t").exits(0).says("1 of 1 lines ran");
    workspace.replace("a.c", "42", "41");
    workspace.forge("test :t").exits(3);
}

#[test]
fn the_projects_own_rules_say_which_files_are_tests() {
    let passing = "def test(): pass\n";
    let files = [
        ("pytest.ini", "[pytest]\npython_files = check_*.py\ntestpaths = tests library\naddopts = --doctest-modules"),
        ("tests/conftest.py", "collect_ignore = ['check_ignored.py']"),
        ("tests/check_a.py", passing),
        ("tests/check_ignored.py", "no Python"),
        ("shared/check_linked.py", passing),
        ("elsewhere/check_b.py", "no Python"),
        ("library/sums.py", "def test_helper():\n    '>>> 1 + 1\\n2'\n    assert False\n"),
    ];
    each_version("srcs = ['.'], shards = 8", &files, |workspace| {
        workspace.shell("ln -s ../shared tests/linked");
        assert!(workspace.shell("cp -a . ../plain; cd ../plain; python3 -m pytest -q").contains("3 passed"));
        workspace.forge("test").exits(0).judges(&[
            ("library.sums.sums.test_helper", "passed"),
            ("tests.check_a.test", "passed"),
            ("tests.linked.check_linked.test", "passed"),
        ]);
        workspace.write("tests/check_new.py", passing);
        let outcome = workspace.forge("test");
        let ran = outcome.exits(0).cases([4, 0, 0, 0]).summary["ran"].as_array().unwrap();
        assert_eq!(ran.iter().filter(|action| action["kind"] == "test").count(), 1);
    });
    each_version("srcs = ['tests'], include = ['**/check_l*.py']", &files[2..5], |workspace| {
        workspace.shell("ln -s ../shared tests/linked; ln -s ../tests shared/back");
        workspace.forge("test").exits(0).judges(&[("tests.linked.check_linked.test", "passed")]);
    });
}

#[test]
fn a_case_that_a_plugin_reruns_is_flaky() {
    let tests =
        "tries = []\ndef test_flaky():\n    tries.append(1)\n    assert len(tries) == 3\ndef test_steady(): pass\n";
    each_version("srcs = ['test_a.py'], args = ['--reruns=3']", &[("test_a.py", tests)], |workspace| {
        workspace.forge("test").exits(0).judges(&[("test_a.test_flaky", "flaky"), ("test_a.test_steady", "passed")]);
        workspace.replace("test_a.py", "== 3", "== 9");
        workspace.forge("test").exits(3).judges(&[("test_a.test_flaky", "failed"), ("test_a.test_steady", "passed")]);
    });
}

#[test]
fn an_excluded_folder_is_not_imported_and_a_named_text_has_doctests() {
    let files =
        [("tests/test_a.py", "def test(): pass"), ("tests/gpu/conftest.py", "import absent"), ("a.rst", ">>> 1\n2\n")];
    each_version("srcs = ['tests', 'a.rst'], exclude = ['gpu']", &files, |workspace| {
        workspace.forge("test").exits(3).cases([1, 1, 0, 0]);
    });
}

#[test]
fn a_shard_has_the_settings_the_hooks_the_order_and_the_cache_of_a_whole_run() {
    let notes_its_turn = |name: &str| format!("def test(cache): cache.set('a/b', 1); print('turn of {name}')\n");
    let files = [
        ("tests/unit/pytest.ini", "[pytest]\naddopts = -k nothing"),
        ("tests/unit/test_z.py", &*notes_its_turn("z")),
        ("tests/unit/a/test_b.py", &notes_its_turn("b")),
        ("tests/hooks/conftest.py", "def pytest_collection_modifyitems(items): print('turn of the hook')"),
    ];
    let turns =
        |text: &str| Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once("turn of ")?.1.to_owned())));
    each_version("srcs = ['tests'], args = ['-s']", &files, |workspace| {
        let build_file = workspace.read("BUILD.forge");
        let version = build_file.split_once("'PYTHONPATH': '").and_then(|(_, rest)| rest.split('\'').next());
        let plain =
            format!("cp -a . ../plain; cd ../plain; PYTHONPATH={} python3 -m pytest -s tests", version.unwrap_or(""));
        let expected = turns(&workspace.shell(&plain));
        assert_eq!(expected.len(), 3);
        workspace.forge("test").exits(0).cases([2, 0, 0, 0]);
        let log = workspace.forge("test --test-output all").stderr;
        assert_eq!(turns(log.split_once("test pytest").unwrap().1), expected);
    });
}
