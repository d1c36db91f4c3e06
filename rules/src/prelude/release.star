"""Packing what was built, and publishing it."""

def _pack(ctx):
    output = ctx.actions.declare_file("%s.%s" % (ctx.label.name.split("/")[-1], ctx.attr.format))
    ctx.actions.archive(output, ctx.files.srcs, strip_prefix = ctx.attr.strip_prefix, prefix = ctx.attr.prefix)
    return [files_info([output])]

archive = rule(_pack, runs_actions = False, attrs = {
    "format": attr.string(default = "tar.zst", values = ["tar.zst", "tar.gz"]),
    "prefix": attr.string(),
    "srcs": attr.label_list(mandatory = True, allow_files = True),
    "strip_prefix": attr.string(),
})

def _gates(ctx):
    """What must be built, and which tests must pass, before a side effect."""
    if any([CommandInfo in target for target in ctx.attr.after]):
        fail("`after` cannot hold a `command` or an `oci_push`, which only `forge run` starts\nhint: run one, and then the other")
    if any([TestInfo in target and not target[TestInfo].tests for target in ctx.attr.after]):
        fail("`after` holds a suite with no test\nhint: check its `tests` and `tags`")
    tests = [test for target in ctx.attr.after if TestInfo in target for test in target[TestInfo].tests]
    return with_programs(ctx.attr.after), {str(test.label): test.step for test in tests}

def _side_effect(ctx):
    needs, tests = _gates(ctx)
    data = with_programs(ctx.attr.data)
    handle = ctx.actions.command(
        ctx.attr.cmd,
        files = data,
        locations = locations(ctx.attr.data),
        needs = needs,
        tests = tests,
        secrets = ctx.attr.secrets,
    )
    return [files_info(data), CommandInfo(command = handle)]

command = rule(_side_effect, attrs = {
    "after": attr.label_list(),
    "cmd": attr.string(mandatory = True),
    "data": attr.label_list(allow_files = True),
    "secrets": attr.string_list(),
})

def _oci_push(ctx):
    # As on any target, this one only keeps it out of `//...`.
    tags = [ctx.expand(tag) for tag in ctx.attr.tags if tag != "manual"]
    if not tags:
        fail("a push needs a tag\nhint: write `tags = [\"latest\"]`")
    needs, tests = _gates(ctx)
    for target in ctx.attr.after:
        if TestInfo not in target and all([file.is_source for file in target.files.to_list()]):
            fail("%s in `after` is no test and builds nothing\nhint: name the test, and not its script" % target.label)
    handle = ctx.actions.push_image(
        image_of(ctx, "image", ctx.attr.image),
        repository = ctx.attr.repository,
        tags = tags,
        needs = needs,
        tests = tests,
    )
    return [files_info([]), CommandInfo(command = handle)]

oci_push = rule(_oci_push, runs_actions = False, attrs = {
    "after": attr.label_list(),
    "image": attr.label(mandatory = True, providers = [ToolchainInfo]),
    "repository": attr.string(mandatory = True),
})
