"""Tests."""

def _test_rule(make, attrs):
    """`make` takes the context and the arguments that all test steps have. It gives the step, and a program or a list of outputs."""

    def implementation(ctx):
        if getattr(ctx.attr, "shards", None) != None and not (1 <= ctx.attr.shards and ctx.attr.shards <= 10000):
            fail("`shards` must be at least 1, and at most 10000\nhint: leave it out for the default")
        group_size = getattr(ctx.attr, "group_size", None)
        if group_size != None and (group_size < 1 or getattr(ctx.attr, "select", None) != "functions"):
            fail("`group_size` must be at least 1, and needs `select = \"functions\"`\nhint: leave it out, and forge chooses the size")
        if not (0 <= ctx.attr.retries and ctx.attr.retries <= 100):
            fail("`retries` must be from 0 to 100\nhint: it counts the tries after the first")
        program = getattr(ctx.attr, "binary", None)
        known = locations(ctx.attr.data + ([program] if type(program) == "Target" else []))
        data = with_programs(ctx.attr.data)
        step, made = make(
            ctx,
            arguments = [ctx.expand(argument, locations = known) for argument in ctx.attr.args],
            data = data,
            env = {name: ctx.expand(value, locations = known) for name, value in ctx.attr.env.items()},
            retries = ctx.attr.retries,
        )
        files, program = (made, None) if type(made) == "list" else ([made], made)
        return [
            files_info(files + [file for file in data if not file.is_source], program),
            TestInfo(tests = [struct(label = ctx.label, tags = ctx.attr.tags, step = step)]),
        ]

    of_every_test = {"args": attr.string_list(), "data": attr.label_list(allow_files = True), "retries": attr.int()}
    return rule(implementation, test = True, attrs = of_every_test | attrs)

_SELECTION = {"group_size": attr.int(default = None), "select": attr.string(default = "files", values = ["files", "functions"])}

def _selection(ctx):
    return {name: getattr(ctx.attr, name) for name in _SELECTION}

def _run_gtest(ctx, env, **common):
    if any([argument.startswith("--gtest_output") for argument in ctx.attr.args]):
        fail("`args` cannot hold `--gtest_output`, since forge reads that report\nhint: pass `--junit FILE` to forge")
    env |= {"GTEST_FILTER": ctx.attr.filter} if ctx.attr.filter else {}
    binary = ctx.executable.binary
    return ctx.actions.test(executable = binary, env = env, gtest_shards = ctx.attr.shards, **(common | _selection(ctx))), binary

gtest = _test_rule(_run_gtest, _SELECTION | {
    "binary": attr.label(mandatory = True, executable = True, gives_toolchain = True, or_string = "absolute_path"),
    "filter": attr.string(),
    "shards": attr.int(default = 1),
})

def _run_script(ctx, **common):
    return ctx.actions.test(executable = ctx.executable.src, shards = ctx.attr.shards, **common), ctx.executable.src

sh_test = _test_rule(_run_script, {
    "shards": attr.int(default = 1),
    "src": attr.label(mandatory = True, executable = True, allow_files = True, gives_toolchain = True),
})

def _run_ctest(ctx, arguments, **common):
    project = ctx.attr.project[CMakeInfo]
    targets = ctx.attr.targets or ["all"]
    on_demand = targets if _may_build_on_demand() else []
    built = [ctx.actions.build_in_place(project.ninja, target) for target in targets if not on_demand]
    selection = ["-R", ctx.attr.filter] if ctx.attr.filter else []
    for flag, labels in [
        ("-L", [label for label in ctx.attr.labels if not label.startswith("-")]),
        ("-LE", [label[1:] for label in ctx.attr.labels if label.startswith("-")]),
    ]:
        quoted = ["".join(["\\" + c if c in "\\[]^$.*+?|()" else c for c in label.elems()]) for label in labels]
        selection += [flag, "^(%s)$" % "|".join(quoted)] if labels else []
    steps = [target.step for target in built]
    shards, batch = ctx.attr.shards or 0, ctx.attr.batch
    step = ctx.actions.ctest(project.ninja, steps, arguments = selection + arguments, shards = shards, batch = batch, on_demand = on_demand, **(common | _selection(ctx)))
    return step, [target.file for target in built]

ctest = _test_rule(_run_ctest, _SELECTION | {
    "batch": attr.bool(),
    "filter": attr.string(),
    "labels": attr.string_list(),
    "project": attr.label(mandatory = True, providers = [CMakeInfo], gives_toolchain = True),
    "shards": attr.int(default = None),
    "targets": attr.string_list(),
})

def _run_pytest(ctx, **common):
    include, exclude = ctx.attr.include, ctx.attr.exclude
    return ctx.actions.pytest(ctx.files.srcs, include = include, exclude = exclude, shards = ctx.attr.shards, **common), []

pytest = _test_rule(_run_pytest, {
    "exclude": attr.string_list(),
    "include": attr.string_list(),
    "shards": attr.int(default = 1),
    "srcs": attr.label_list(mandatory = True, allow_files = True),
})

def _run_for_each(ctx, arguments, **common):
    command = " ".join([ctx.attr.cmd.rstrip()] + [shell_word(argument) for argument in arguments])
    ninja = ctx.attr.project[CMakeInfo].ninja if ctx.attr.project else None
    return ctx.actions.test_each(command, ctx.files.srcs, ninja, locations = locations(ctx.attr.data), **common), []

for_each_source = _test_rule(_run_for_each, {
    "cmd": attr.string(mandatory = True),
    "project": attr.label(providers = [CMakeInfo], gives_toolchain = True),
    "srcs": attr.label_list(allow_files = True),
})

def shell_word(text):
    """One word of a `cmd`, whatever it holds."""
    return "'%s'" % text.replace("'", "'\\''").replace("$", "$$")

def _with_options(tool, options, args):
    return " ".join([shell_word(tool), options] + [shell_word(argument) for argument in args])

def clang_tidy(tool = "clang-tidy", args = [], **attributes):
    """Checks each file with the flags of its compile. A warning fails it."""
    command = _with_options(tool, "--quiet --warnings-as-errors='*'", args) + " $< --"

    # The flags may be GCC's.
    flags = " $(FLAGS) -Wno-unknown-warning-option" if attributes.get("project") else ""
    for_each_source(cmd = command + flags, **attributes)

def clang_format(tool = "clang-format", args = [], **attributes):
    """Checks that each file is formatted."""
    for_each_source(cmd = _with_options(tool, "--dry-run --Werror", args) + " $<", **attributes)

def _test_suite(ctx):
    def is_selected(test):
        wanted = [tag for tag in ctx.attr.tags if tag != "manual"]
        return all([tag[1:] not in test.tags if tag.startswith("-") else tag in test.tags for tag in wanted])

    tests = [test for target in ctx.attr.tests for test in target[TestInfo].tests if is_selected(test)]
    return [files_info([]), TestInfo(tests = tests)]

test_suite = rule(
    _test_suite,
    attrs = {"tests": attr.label_list(providers = [TestInfo], every_test_if_empty = True)},
    runs_actions = False,
)
