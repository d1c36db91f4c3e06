"""Rules for any language."""

def locations(targets):
    """What `$(location)` means for each of some targets: its program, or else its files."""
    found = {}
    for target in targets:
        program = target[DefaultInfo].executable
        found[str(target.label)] = [file.path for file in ([program] if program else target.files.to_list())]
    return found

def with_programs(targets):
    """The files of some targets, with their programs and what those need."""
    infos = [target[DefaultInfo] for target in targets]
    files = [info.files for info in infos] + [info.runfiles.files for info in infos]
    return depset([info.executable for info in infos if info.executable], files).to_list()

def _genrule(ctx):
    outputs = ctx.outputs.outs + [ctx.actions.declare_directory(name) for name in ctx.attr.out_dirs]
    if not outputs:
        fail("a genrule needs an output\nhint: name one in `outs` or `out_dirs`")
    names = ctx.attr.outs + ctx.attr.out_dirs
    sources, paths = [file.path for file in ctx.files.srcs], [file.path for file in outputs]
    command = ctx.expand(
        ctx.attr.cmd,
        shell = True,
        variables = {
            "<": sources,
            "@": paths,
            "@D": [outputs[0].dirname if len(outputs) == 1 else ctx.output_folder],
            "OUTS": paths,
            "RULEDIR": [ctx.output_folder],
            "SRCS": sources,
        },
        locations = locations(ctx.attr.srcs + ctx.attr.tools) | {name: [path] for name, path in zip(names, paths)},
    )
    ctx.actions.run(
        executable = "/bin/bash",
        arguments = ["-euo", "pipefail", "-c", command],
        inputs = with_programs(ctx.attr.srcs + ctx.attr.tools),
        outputs = outputs,
        mnemonic = "genrule",
        every_core = "$(JOBS)" in ctx.attr.cmd,
    )
    return [files_info(outputs, outputs[0] if ctx.attr.executable else None)]

genrule = rule(_genrule, attrs = {
    "cmd": attr.string(mandatory = True),
    "executable": attr.bool(),
    "out_dirs": attr.string_list(),
    "outs": attr.output_list(),
    "srcs": attr.label_list(allow_files = True),
    "tools": attr.label_list(allow_files = True),
})

filegroup = rule(
    lambda ctx: [files_info(ctx.files.srcs)],
    attrs = {"srcs": attr.label_list(allow_files = True)},
    runs_actions = False,
)

alias = rule(
    lambda ctx: ctx.attr.actual.providers,
    attrs = {"actual": attr.label(mandatory = True, allow_files = True)},
    runs_actions = False,
)
