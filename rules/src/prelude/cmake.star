"""CMake projects, unchanged."""

CMakeInfo = provider("A configured project.", ["ninja", "all", "installs", "prefix", "git"])
InstallInfo = provider("Install trees, ready for `/forge/deps`: a target's own, and those that it was built against.", ["trees", "prefix"])

_DEPS = "/forge/deps"

_LIBRARY_FOLDERS = ["lib", "lib64", "lib/x86_64-linux-gnu"]

_STAGE = "/forge/stage"

# A link to the staged folder of the project's own prefix, which only its install script knows.
_OWN_PREFIX = "/forge/own prefix"

# It runs the CMake that configured the project, which need not be the first on this target's PATH.
_INSTALL = """
prefix=$(sed -n 's/^  set(CMAKE_INSTALL_PREFIX "\\(.*\\)")$/\\1/p' cmake_install.cmake)
ln -s "$DESTDIR/$prefix" '%s'
exec "$(sed -n s/^CMAKE_COMMAND:INTERNAL=//p CMakeCache.txt)" --install /forge/build "$@"
""" % _OWN_PREFIX

_SIGNS_OF_A_FAILED_DOWNLOAD = ["Failed to clone repository", "Each download failed"]

_DOWNLOAD_HINT = "`forge init` pins what FetchContent and ExternalProject download, in the attribute `downloads`; `fetch` gives one a source of your own"

def _cmake_value(value):
    if type(value) == "bool":
        return "ON" if value else "OFF"
    return str(value)

def _cmake_project(ctx):
    installs = depset(transitive = [dep[InstallInfo].trees for dep in ctx.attr.deps])
    fetched = {name: target.files.to_list()[0] for name, target in ctx.attr.fetch.items()}

    # These two let programs find their libraries in forge-out. Neither changes what is installed.
    defines = {"CMAKE_BUILD_RPATH_USE_ORIGIN": True}
    configure_env, run_env = {}, {}
    if ctx.attr.deps:
        defines["CMAKE_BUILD_RPATH"] = "$ORIGIN"

        # Installed programs and libraries usually have no RPATH.
        run_env = {"LD_LIBRARY_PATH": ctx.actions.prepend(":".join([_DEPS + "/" + folder for folder in _LIBRARY_FOLDERS]))}

        # The variable adds to a prefix path in `defines`, which a definition would replace.
        configure_env = run_env | {"CMAKE_PREFIX_PATH": ctx.actions.prepend(_DEPS)}
    if ctx.attr.build_type:
        defines["CMAKE_BUILD_TYPE"] = ctx.attr.build_type
    defines |= {"FETCHCONTENT_SOURCE_DIR_" + name.upper(): folder.path for name, folder in fetched.items()}
    defines |= ctx.attr.defines
    flags = ["-D%s=%s" % (name, _cmake_value(defines[name])) for name in sorted(defines)]
    if ctx.attr.stamp:
        flags = [flag.replace("$(GIT_COMMIT)", ctx.expand("$(GIT_COMMIT)")) for flag in flags]

    if ctx.attr.downloads != None:
        ctx.actions.serve_downloads({address: target.files.to_list() for address, target in ctx.attr.downloads.items()})

    source_path, source_steps = _cmake_source_path(ctx.file.src)
    configure = ctx.actions.run(
        executable = "cmake",
        arguments = ["-G", "Ninja", "-S", source_path, "-B", "/forge/build"] + flags,
        env = configure_env,
        inputs = [ctx.file.src] + fetched.values() + ctx.files.data,
        after = source_steps + [ctx.actions.place(tree, _DEPS) for tree in installs.to_list()],
        # As with `cmake -B build`, since `execute_process` starts its commands wherever CMake was started.
        working_folder = ctx.file.src.path,
        whole_workspace = True,
        exact_sizes = True,
        allow_sccache = False,
        show_output = "when_run",
        hints = {sign: _DOWNLOAD_HINT for sign in _SIGNS_OF_A_FAILED_DOWNLOAD},
        mnemonic = "configure",
        progress_message = ctx.file.src.short_path or ".",
    )
    ninja = ctx.actions.import_ninja(configure, ctx.file.src, env = run_env)
    _check_source_path(ninja, configure, source_path)
    everything = ctx.actions.build_ninja(ninja, "all")
    return [
        files_info([everything.file]),
        CMakeInfo(
            ninja = ninja,
            all = everything.step,
            installs = installs,
            prefix = defines.get("CMAKE_INSTALL_PREFIX", "/usr/local"),
            git = ctx.attr.git,
        ),
    ]

cmake_project = rule(_cmake_project, attrs = {
    "build_type": attr.string(),
    "data": attr.label_list(allow_files = True),
    "defines": attr.scalar_dict(),
    "deps": attr.label_list(providers = [InstallInfo]),
    "downloads": attr.string_keyed_label_dict(default = None, allow_files = True),
    "fetch": attr.string_keyed_label_dict(allow_files = True),
    "git": attr.bool(default = True),
    "src": attr.label(default = ".", allow_single_file = True, prefer_files = True),
})

def _cmake_target(ctx):
    tags = [tag for tag in ctx.attr.tags if tag in ["any-core-count", "exclusive", "no-cache", "no-remote", "requires-network"]]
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
    prefix = ctx.attr.prefix
    if prefix and not prefix.startswith("/"):
        fail("`prefix` must be an absolute path\nhint: such as `/opt/rocm`")
    install = ctx.actions.run(
        executable = "/bin/sh",
        arguments = ["-ec", _INSTALL, "sh"] + (["--prefix", prefix] if prefix else []),
        env = {"DESTDIR": _STAGE},
        git = project.git,
        after = [project.all],
        working_folder = "/forge/build",
        whole_workspace = True,
        show_output = "never",
        allow_sccache = False,
        mnemonic = "install",
        progress_message = prefix or ctx.label.name,
    )
    _offer_to_install(project.ninja, project.all, prefix or "")

    # Destinations may be absolute: under the prefix that configure knew, or under none.
    folders = ([_STAGE + prefix] if prefix else []) + [_OWN_PREFIX, _STAGE]
    as_a_dependency = ctx.actions.export(install, folders, relocate = _DEPS)
    return [
        files_info([ctx.actions.export(install, folders)]),
        InstallInfo(trees = depset([as_a_dependency], [project.installs]), prefix = prefix or project.prefix),
    ]

cmake_install = rule(_cmake_install, attrs = {
    "prefix": attr.string(),
    "project": attr.label(mandatory = True, providers = [CMakeInfo], gives_toolchain = True),
})
