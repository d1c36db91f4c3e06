"""Tests."""

def _gtest(ctx):
    if ctx.attr.shards < 1:
        fail("`shards` must be at least 1\nhint: leave it out for one shard")
    if any([argument.startswith("--gtest_output") for argument in ctx.attr.args]):
        fail("`args` cannot hold `--gtest_output`, since forge reads that report\nhint: pass `--junit FILE` to forge")
    known = locations(ctx.attr.data + ([] if type(ctx.attr.binary) == "string" else [ctx.attr.binary]))
    env = {name: ctx.expand(value, locations = known) for name, value in ctx.attr.env.items()}
    data = with_programs(ctx.attr.data)
    step = ctx.actions.test(
        executable = ctx.executable.binary,
        arguments = [ctx.expand(argument, locations = known) for argument in ctx.attr.args],
        env = env | ({"GTEST_FILTER": ctx.attr.filter} if ctx.attr.filter else {}),
        data = data,
        gtest_shards = ctx.attr.shards,
    )
    return [
        files_info([ctx.executable.binary] + [file for file in data if not file.is_source], ctx.executable.binary),
        TestInfo(tests = [struct(label = ctx.label, tags = ctx.attr.tags, step = step)]),
    ]

gtest = rule(_gtest, test = True, attrs = {
    "args": attr.string_list(),
    "binary": attr.label(mandatory = True, executable = True, gives_toolchain = True, or_string = "absolute_path"),
    "data": attr.label_list(allow_files = True),
    "filter": attr.string(),
    "shards": attr.int(default = 1),
})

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
