"""Toolchains: all that an action finds outside /forge."""

# Its other cache holds inode numbers, which differ between machines.
_INDEX_LIBRARIES = "if [ -x /sbin/ldconfig ]; then /sbin/ldconfig; rm -f /var/cache/ldconfig/aux-cache; fi"

# Debian's packages leave this to their scripts, and without it each start of Python compiles all that it imports.
# Some packages hold files that do not compile on purpose.
_COMPILE_PYTHON = "if [ -x /usr/bin/python3 ]; then /usr/bin/python3 -m compileall -qq /usr/lib/python3* || true; fi"

# Also left to a script. pip does not start with an empty list.
_LIST_AUTHORITIES = "set -- /usr/share/ca-certificates/*/*.crt; if [ -f \"$1\" ]; then cat \"$@\" > /etc/ssl/certs/ca-certificates.crt; fi"

_PIP_INSTALL = "PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-index " + \
               "--no-deps --no-cache-dir --ignore-installed --disable-pip-version-check --no-warn-script-location"

def _quote(text):
    return "'%s'" % text.replace("'", "'\\''")

def _install_wheels(files, options = ""):
    paths = " ".join([_quote(file.path) for file in files])
    found = "find -L %s -maxdepth 1 -name '*.whl' -print0 | sort -z" % paths
    return "%s | xargs -0 -r env %s %s" % (found, _PIP_INSTALL, options)

def _toolchain_rule(make, attrs):
    """`make` gives the toolchain, the target's files, and any further providers."""

    def implementation(ctx):
        made = make(ctx)
        return [files_info(made[1]), ToolchainInfo(toolchain = made[0])] + list(made[2:])

    return rule(implementation, runs_actions = False, attrs = ACTION_ATTRIBUTES | attrs, env_of_actions = False)

def _debian_toolchain(ctx):
    fields = {name: getattr(ctx.attr, name) for name in ["components", "packages", "repositories", "suite"]}
    unpacked = ctx.actions.fetch_toolchain({"rule": "debian_toolchain"} | fields, exclude = ctx.attr.exclude)
    ready = ctx.actions.change_toolchain(
        unpacked,
        command = "\n".join([_INDEX_LIBRARIES, _LIST_AUTHORITIES, _COMPILE_PYTHON]),
        if_present = ["/bin/sh", "/bin/rm", "/sbin/ldconfig"],
        progress_message = ctx.attr.suite,
    )
    return ctx.actions.extend_toolchain(ready, env = ctx.attr.env), []

debian_toolchain = _toolchain_rule(_debian_toolchain, {
    "components": attr.string_list(default = ["main"]),
    "exclude": attr.string_list(),
    "packages": attr.string_list(),
    "repositories": attr.string_list(),
    "suite": attr.string(mandatory = True),
})

def _from_image(ctx, layout, unpacked):
    image = ImageInfo(layout = layout, toolchain = unpacked, is_unchanged = not ctx.attr.env)
    return ctx.actions.extend_toolchain(unpacked, env = ctx.attr.env), [], image

def _oci_toolchain(ctx):
    if type(ctx.attr.image) == "string":
        source = {"rule": "oci_toolchain", "image": ctx.attr.image}
        layout = ctx.actions.declare_directory("image")
        ctx.actions.fetch_image(layout, source)
        return _from_image(ctx, layout, ctx.actions.fetch_toolchain(source, exclude = ctx.attr.exclude))
    return _from_image(ctx, ctx.file.image, ctx.actions.load_image(ctx.file.image, exclude = ctx.attr.exclude))

oci_toolchain = _toolchain_rule(_oci_toolchain, {
    "exclude": attr.string_list(),
    "image": attr.label(mandatory = True, allow_single_file = True, prefer_files = True, or_string = "unless_a_file"),
})

def compose_image(ctx, name, target, with_layers, **options):
    """Declares the folder `name`, with the image of `with_layers`: the toolchain of `target`, and what was added to that."""
    layout = ctx.actions.declare_directory(name)
    base = target[ImageInfo] if type(target) == "Target" and ImageInfo in target else None
    base = (base.layout, base.toolchain) if base else None
    ctx.actions.compose_image(layout, base = base, toolchain = toolchain_of(target), with_layers = with_layers, **options)
    return layout

def image_of(ctx, name, target):
    """The toolchain `target` as an image. If it is none yet, that is made in the folder `name`."""
    if ImageInfo in target and target[ImageInfo].is_unchanged:
        return target[ImageInfo].layout
    return compose_image(ctx, name, target, toolchain_of(target))

def _dockerfile_toolchain(ctx):
    layout = ctx.actions.declare_directory("image")
    ctx.actions.build_image(
        layout,
        dockerfile = ctx.file.dockerfile,
        context = ctx.file.context,
        whole_context = ctx.attr.whole_context,
        args = ctx.attr.args,
        bases = {name: image_of(ctx, "bases/" + name, target) for name, target in ctx.attr.bases.items()},
        secrets = ctx.attr.secrets,
        target = ctx.attr.target,
    )
    return _from_image(ctx, layout, ctx.actions.load_image(layout, exclude = ctx.attr.exclude))

dockerfile_toolchain = _toolchain_rule(_dockerfile_toolchain, {
    "args": attr.string_dict(),
    "bases": attr.string_keyed_label_dict(providers = [ToolchainInfo]),
    "context": attr.label(default = ".", allow_single_file = True, prefer_files = True),
    "dockerfile": attr.label(default = "Dockerfile", allow_single_file = True, prefer_files = True),
    "exclude": attr.string_list(),
    "secrets": attr.string_list(),
    "target": attr.string(),
    "whole_context": attr.bool(),
})

host_toolchain = _toolchain_rule(
    lambda ctx: (ctx.actions.extend_toolchain(ctx.actions.host_toolchain(ctx.attr.paths), env = ctx.attr.env), []),
    {"paths": attr.string_list()},
)

def _is_packed(file):
    return file.extension in ["deb", "tar", "tgz", "whl"] or ".tar." in file.basename

def _layers(target):
    files = target.files.to_list()
    if InstallInfo in target:
        return [(files, target[InstallInfo].prefix)]
    packed = [file for file in files if _is_packed(file)]
    return [([file], None) for file in packed] or [(files, None)]

def _with_layers(ctx):
    """Gives `base` with `layers` and `env`, and those layers as `extend_toolchain` takes them."""
    layers = [layer for target in ctx.attr.layers for layer in _layers(target)]
    made = ctx.actions.extend_toolchain(toolchain_of(ctx.attr.base), layers = layers, env = ctx.attr.env)
    loose = [file for files, prefix in layers if prefix == None for file in files]
    if layers:
        made = ctx.actions.change_toolchain(
            made,
            command = "\n".join(([_install_wheels(loose)] if loose else []) + [_INDEX_LIBRARIES]),
            inputs = loose,
            if_present = ["/bin/sh", "/bin/rm", "/usr/bin/find", "/usr/bin/sort", "/usr/bin/xargs"],
            progress_message = "layers",
        )
    return made, layers

def _toolchain(ctx):
    made, _ = _with_layers(ctx)

    # One action each, so that an edit to a later command does not repeat the earlier ones.
    for number, command in enumerate(ctx.attr.setup):
        made = ctx.actions.change_toolchain(made, command = command, inputs = ctx.files.data, progress_message = "command %d" % (number + 1))
    if type(ctx.attr.base) == "Target" and ImageInfo in ctx.attr.base:
        base = ctx.attr.base[ImageInfo]
        return made, [], ImageInfo(layout = base.layout, toolchain = base.toolchain, is_unchanged = False)
    return made, []

toolchain = _toolchain_rule(_toolchain, {
    "base": attr.toolchain(mandatory = True),
    "data": attr.label_list(allow_files = True),
    "layers": attr.label_list(allow_files = True),
    "setup": attr.strings(),
})

def _oci_image(ctx):
    made, layers = _with_layers(ctx)
    layout = compose_image(
        ctx,
        "image",
        ctx.attr.base,
        made,
        added = layers,
        entrypoint = ctx.attr.entrypoint or None,
        labels = {name: ctx.expand(value) for name, value in ctx.attr.labels.items()},
    )
    return made, [layout], ImageInfo(layout = layout, toolchain = made, is_unchanged = True)

oci_image = _toolchain_rule(_oci_image, {
    "base": attr.toolchain(mandatory = True),
    "entrypoint": attr.strings(),
    "labels": attr.string_dict(),
    "layers": attr.label_list(allow_files = True),
})

def _pip_packages(ctx):
    base = toolchain_of(ctx.attr.toolchain)
    wheels = ctx.actions.fetch_wheels(ctx.attr.requirements, base)

    # Beside the toolchain and not in it, since `host` cannot be changed.
    site = ctx.actions.declare_directory("site")
    ctx.actions.run(
        executable = "/bin/sh",
        arguments = ["-ec", _install_wheels([wheels], "--target " + _quote(site.path))],
        inputs = [wheels],
        outputs = [site],
        toolchain = base,
        mnemonic = "install",
        progress_message = "wheels",
    )
    paths = {"PATH": site.path + "/bin:$PATH", "PYTHONPATH": site.path + ":$PYTHONPATH"}
    installed = ctx.actions.extend_toolchain(base, files = [site], env = paths)
    own = {name: value.replace("$(SITE)", site.path) for name, value in ctx.attr.env.items()}
    return ctx.actions.extend_toolchain(installed, env = own), [wheels]

pip_packages = _toolchain_rule(_pip_packages, {
    "requirements": attr.string_list(mandatory = True),
    "toolchain": attr.toolchain(),
})
