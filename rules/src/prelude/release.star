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

def _side_effect(ctx):
    if any([CommandInfo in target for target in ctx.attr.after]):
        fail("`after` cannot hold a `command`, which only `forge run` starts\nhint: run one, and then the other")
    if any([TestInfo in target and not target[TestInfo].tests for target in ctx.attr.after]):
        fail("`after` holds a suite with no test\nhint: check its `tests` and `tags`")
    data = with_programs(ctx.attr.data)
    handle = ctx.actions.command(
        ctx.attr.cmd,
        files = data,
        locations = locations(ctx.attr.data),
        needs = with_programs(ctx.attr.after),
        tests = {str(test.label): test.step for target in ctx.attr.after if TestInfo in target for test in target[TestInfo].tests},
        secrets = ctx.attr.secrets,
    )
    return [files_info(data), CommandInfo(command = handle)]

command = rule(_side_effect, attrs = {
    "after": attr.label_list(),
    "cmd": attr.string(mandatory = True),
    "data": attr.label_list(allow_files = True),
    "secrets": attr.string_list(),
})
