//! Tools that compare the times of files come to the same end as in a plain build.

use super::project;

#[test]
fn make_rebuilds_what_is_older_than_its_source_and_nothing_else() {
    let files = [
        ("vendor/Makefile", "out: in\n\tcp in out\n"),
        ("vendor/in", "new\n"),
        ("vendor/out", "old\n"),
        ("build.sh", "make -s -C \"$1/vendor\"; cp \"$1/vendor/out\" result"),
    ];
    let workspace = project("step(build)", &files);
    workspace.shell("touch -d '1 hour ago' vendor/out");
    workspace.gives_as_plain("new\n");
    workspace.shell("touch -d '2 hours ago' vendor/in");
    assert_eq!(workspace.plain_result(), "old\n");
    workspace.builds("old\n");
    workspace.shell("touch -d '3 hours ago' vendor/in");
    workspace.builds("old\n").ran(&[]);
}

#[test]
fn an_object_from_before_a_pull_is_older_than_the_pulled_source() {
    let files = [
        ("Makefile", "out: in\n\tcp in out\n"),
        ("in", "pulled\n"),
        ("build.sh", "make -s -C \"$1\"; cp \"$1/out\" result"),
    ];
    let workspace = project("step(build)", &files);
    workspace.commit();
    workspace.shell("touch -d '2 hours ago' Makefile; echo stale > out; touch -d '1 hour ago' out");
    workspace.gives_as_plain("pulled\n");
}

#[test]
fn what_a_step_writes_is_newer_than_what_it_saw_and_a_time_that_it_sets_is_kept() {
    let files = [
        ("one.sh", "echo > a; sleep 0.05; echo > b; touch -d @1000000000 dated; cp -p \"$1/source\" copy; sleep 0.05"),
        ("two.sh", "echo > c; sleep 0.05"),
        ("three.sh", "echo > d; ln -s \"$1/source\" link; (ls -Lt a b c d dated link; stat -c %Y dated) > result"),
        ("four.sh", "[ copy -nt link ] || [ copy -ot link ] || echo same >> result"),
        ("source", ""),
    ];
    let workspace = project("step(one)\nstep(two one)\nstep(three two)\nstep(four three)", &files);
    workspace.gives_as_plain("d\nc\nb\na\nlink\ndated\n1000000000\nsame\n");
}

#[test]
fn a_second_copy_to_one_name_is_not_skipped() {
    let lists = "file(COPY defaults/result DESTINATION .)\nfile(COPY site/result DESTINATION .)";
    let workspace = project(lists, &[("defaults/result", "on\n"), ("site/result", "no\n")]);
    workspace.shell("touch -d '1 day ago' defaults/result");
    workspace.gives_as_plain("no\n");
    workspace.commit();
    workspace.gives_as_plain("no\n");
}

#[test]
fn two_headers_with_the_same_text_are_both_included() {
    let lists = "enable_language(C)\nadd_executable(app main.c)\nstep(run app)";
    let header = "#pragma once\n#include \"part.h\"\n";
    let main = "int puts(const char *);\nint main(void) {\n#include \"a/all.h\"\n#include \"b/all.h\"\n}\n";
    let files = [
        ("a/all.h", header),
        ("b/all.h", header),
        ("a/part.h", "puts(\"a\");"),
        ("b/part.h", "puts(\"b\");"),
        ("main.c", main),
        ("run.sh", "./app > result"),
    ];
    let workspace = project(lists, &files);
    workspace.shell("touch -d '1 day ago' a/all.h");
    workspace.gives_as_plain("a\nb\n");
}

#[test]
fn make_sees_that_a_committed_edit_is_newer_than_what_was_made_from_it() {
    let files = [
        ("Makefile", "out: in\n\tcp in out\n"),
        ("in", "edited\n"),
        ("out", "stale\n"),
        ("build.sh", "make -s -C \"$1\"; cp \"$1/out\" result"),
    ];
    let workspace = project("step(build)", &files);
    workspace.shell("touch -d '1 hour ago' out");
    workspace.commit();
    workspace.gives_as_plain("edited\n");
}

#[test]
fn make_finds_a_folder_that_an_earlier_step_made_up_to_date() {
    let files = [
        ("Makefile", "unpacked: $(SOURCE)/archive\n\tmkdir -p $@ && cp $< $@/file\n"),
        ("archive", "original\n"),
        ("first.sh", "make -f \"$1/Makefile\" SOURCE=\"$1\"; echo patched > unpacked/file"),
        ("second.sh", "make -f \"$1/Makefile\" SOURCE=\"$1\"; cp unpacked/file result"),
    ];
    project("step(first)\nstep(second first)", &files).gives_as_plain("patched\n");
}
