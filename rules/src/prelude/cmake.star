"""CMake projects, unchanged."""

CMakeInfo = provider("A configured project.", ["ninja", "all", "installs", "prefix"])
InstallInfo = provider("Install trees: a target's own, and those that it was built against.", ["trees", "prefix"])

_DEPS = "/forge/deps"

# The one that configured the project, which need not be the first on this target's PATH.
_OWN_CMAKE = 'exec "$(sed -n s/^CMAKE_COMMAND:INTERNAL=//p CMakeCache.txt)" "$@"'

def _cmake_value(value):
    if type(value) == "bool":
        return "ON" if value else "OFF"
    return str(value)

def _cmake_project(ctx):
    installs = depset(transitive = [dep[InstallInfo].trees for dep in ctx.attr.deps])
    fetched = {name: target.files.to_list()[0] for name, target in ctx.attr.fetch.items()}
    defines = {
        "CMAKE_INSTALL_PREFIX": _DEPS,
        # These let programs find their libraries in forge-out and in another project's view alike.
        "CMAKE_BUILD_RPATH_USE_ORIGIN": True,
        "CMAKE_INSTALL_RPATH": "$ORIGIN;$ORIGIN/../lib;$ORIGIN/../lib64",
    }
    if ctx.attr.deps:
        defines["CMAKE_BUILD_RPATH"] = "$ORIGIN"
    if ctx.attr.build_type:
        defines["CMAKE_BUILD_TYPE"] = ctx.attr.build_type
    defines |= {"FETCHCONTENT_SOURCE_DIR_" + name.upper(): folder.path for name, folder in fetched.items()}
    defines |= ctx.attr.defines
    flags = ["-D%s=%s" % (name, _cmake_value(defines[name])) for name in sorted(defines)]
    if ctx.attr.stamp:
        flags = [flag.replace("$(GIT_COMMIT)", ctx.expand("$(GIT_COMMIT)")) for flag in flags]

    if ctx.attr.downloads != None:
        ctx.actions.serve_downloads({address: target.files.to_list() for address, target in ctx.attr.downloads.items()})

    configure = ctx.actions.run(
        executable = "cmake",
        arguments = ["-G", "Ninja", "-S", ctx.file.src.path, "-B", "/forge/build"] + flags,
        # The variable adds to a prefix path in `defines`, which a definition would replace.
        env = {"CMAKE_PREFIX_PATH": (_DEPS + ":" + ctx.attr.env.get("CMAKE_PREFIX_PATH", "")).rstrip(":")},
        inputs = [ctx.file.src] + fetched.values() + ctx.files.data,
        after = [ctx.actions.place(tree, _DEPS) for tree in installs.to_list()],
        working_folder = "/forge/build",
        whole_workspace = True,
        exact_sizes = True,
        allow_sccache = False,
        show_output = "when_run",
        hints = {"-populate": "FetchContent cannot download here: give it a pinned source with `fetch = {\"NAME\": LABEL}`"},
        mnemonic = "configure",
        progress_message = ctx.file.src.short_path or ".",
    )
    ninja = ctx.actions.import_ninja(configure, ctx.file.src)
    everything = ctx.actions.build_ninja(ninja, "all")
    return [
        files_info([everything.file]),
        CMakeInfo(ninja = ninja, all = everything.step, installs = installs, prefix = defines["CMAKE_INSTALL_PREFIX"]),
    ]

cmake_project = rule(_cmake_project, attrs = {
    "build_type": attr.string(),
    "data": attr.label_list(allow_files = True),
    "defines": attr.scalar_dict(),
    "deps": attr.label_list(providers = [InstallInfo]),
    "downloads": attr.string_keyed_label_dict(default = None, allow_files = True),
    "fetch": attr.string_keyed_label_dict(allow_files = True),
    "src": attr.label(default = ".", allow_single_file = True, prefer_files = True),
})

def _cmake_target(ctx):
    tags = [tag for tag in ctx.attr.tags if tag in ["exclusive", "no-cache", "no-remote", "requires-network"]]
    built = ctx.actions.build_ninja(
        ctx.attr.project[CMakeInfo].ninja,
        ctx.attr.target or ctx.label.name,
        ctx.attr.outs,
        own_last_step = any([tags, ctx.attr.toolchain] + [getattr(ctx.attr, name) for name in ACTION_ATTRIBUTES]),
    )
    return [files_info([built.file], built.file)]

cmake_target = rule(_cmake_target, attrs = {
    "outs": attr.string_list(),
    "project": attr.label(mandatory = True, providers = [CMakeInfo], gives_toolchain = True),
    "target": attr.string(),
})

def _cmake_install(ctx):
    project = ctx.attr.project[CMakeInfo]
    prefix = ctx.attr.prefix or project.prefix
    if not prefix.startswith("/"):
        fail("`prefix` must be an absolute path\nhint: such as `/opt/rocm`")

    # Nothing outside /forge can be written.
    stage = "" if prefix == project.prefix and prefix == _DEPS else "/forge/stage"
    install = ctx.actions.run(
        executable = "/bin/sh",
        arguments = ["-c", _OWN_CMAKE, "cmake", "--install", "/forge/build", "--prefix", prefix],
        env = {"DESTDIR": stage} if stage else {},
        after = [project.all],
        working_folder = "/forge/build",
        whole_workspace = True,
        show_output = "never",
        allow_sccache = False,
        mnemonic = "install",
        progress_message = prefix,
    )

    # Destinations may be absolute: under the prefix that configure knew, or under none.
    tree = ctx.actions.export(install, [stage + prefix, stage + project.prefix, stage or _DEPS, _DEPS])
    return [files_info([tree]), InstallInfo(trees = depset([tree], [project.installs]), prefix = prefix)]

cmake_install = rule(_cmake_install, attrs = {
    "prefix": attr.string(),
    "project": attr.label(mandatory = True, providers = [CMakeInfo], gives_toolchain = True),
})
