"""Tensile's kernel libraries. `tensile.py` is what each action runs."""

def _common_folder(files):
    if len(files) == 1 and files[0].extension not in ["yaml", "yml"]:
        return files[0].path
    names = files[0].dirname.split("/")
    for file in files:
        shared = [own == other for own, other in zip(names, file.dirname.split("/"))] + [False]
        names = names[:shared.index(False)]
    return "/".join(names)

def _tensile_library(ctx):
    if not ctx.attr.architectures or not ctx.files.logic:
        fail("it needs `logic` and `architectures`\nhint: such as a folder of YAML files, and [\"gfx942\"]")
    tensile = with_programs([ctx.attr.tensile])
    programs = [file for file in tensile if file.basename == "TensileCreateLibrary"] + [ctx.attr.tensile[DefaultInfo].executable]
    start = programs[0].path if programs[0] else _common_folder(tensile)

    def run(step, arguments, **options):
        return ctx.actions.run(
            executable = "python3",
            files = {"/forge/tensile/forge_tensile.py": _tensile_driver()},
            arguments = ["/forge/tensile/forge_tensile.py", step, start, json.encode(ctx.attr.args)] + arguments,
            working_folder = "/tmp",
            # A size would otherwise count for each file that a search of the folders passes.
            exact_sizes = True,
            any_core_count = True,
            allow_sccache = False,
            **options
        )

    probes = [run("probe", [], may_read = tensile, mnemonic = "probe", progress_message = "Tensile")] if ctx.attr.split else []
    folders = []
    for architecture in ctx.attr.architectures:
        folder = ctx.actions.declare_directory(architecture.replace(":", "-"))
        folders.append(folder)
        arguments = [architecture, _common_folder(ctx.files.logic), folder.path]
        common = {"may_read": tensile + ctx.files.logic, "progress_message": architecture, "mnemonic": "tensile"}
        if not ctx.attr.split:
            run("whole", arguments, outputs = [folder], every_core = True, **common)
            continue
        plan = run("plan", arguments, after = probes, every_core = True, **common)
        run("shard", arguments, after = [plan], for_each_in = "/forge/tensile/shards", outputs = [folder], **(common | {"mnemonic": "kernels"}))
    return [files_info(folders)]

tensile_library = rule(_tensile_library, attrs = {
    "architectures": attr.string_list(mandatory = True),
    "args": attr.string_list(),
    "logic": attr.labels(mandatory = True, allow_files = True, prefer_files = True),
    "split": attr.bool(default = True),
    "tensile": attr.label(mandatory = True, allow_files = True, prefer_files = True),
})
