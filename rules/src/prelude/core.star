"""What rules are made of: attributes, providers and `rule()`."""

def depset(direct = None, transitive = None, order = None):
    """An ordered set."""
    items = {item: None for other in transitive or [] for item in other.to_list()}
    items.update({item: None for item in direct or []})
    return struct(to_list = lambda: items.keys())

def _to_list(items):
    return items.to_list() if hasattr(items, "to_list") else list(items or [])

def provider(doc = "", fields = None):
    """A kind of information that a target hands to those that depend on it."""

    def create(**values):
        for name in values:
            if fields != None and name not in fields:
                fail("the provider has no field `%s`\nhint: its fields are %s" % (name, ", ".join(list(fields))))
        return struct(_provider = create, **values)

    return create

DefaultInfo = provider("A target's outputs, its program, and what that needs.", ["files", "executable", "runfiles"])
ToolchainInfo = provider("A toolchain that the target makes.", ["toolchain"])
ImageInfo = provider(
    "The image that a toolchain starts from: as a `layout`, and as a `toolchain`. With `is_unchanged`, nothing was added to it.",
    ["layout", "toolchain", "is_unchanged"],
)
_RunsIn = provider("The toolchain of a target's actions, with its mounts and caches.", ["toolchain"])
CommandInfo = provider("What `forge run` does in place of starting a program.", ["command"])
TestInfo = provider("What `forge test` runs: structs of `label`, `tags` and `step`.", ["tests"])

def _attribute(kind, shape, empty):
    def describe(default = empty, mandatory = False, values = [], doc = "", cfg = None, **options):
        for name in options:
            if kind != "label" or name not in _LABEL_OPTIONS:
                fail("an attribute of this kind has no option `%s`" % name)
        return struct(kind = kind, shape = shape, default = default, mandatory = mandatory, values = values, **options)

    return describe

_LABEL_OPTIONS = [
    "allow_files",
    "allow_single_file",
    "every_test_if_empty",
    "executable",
    "gives_toolchain",
    "or_string",
    "prefer_files",
    "providers",
]

attr = struct(
    bool = _attribute("bool", "one", False),
    int = _attribute("int", "one", 0),
    int_list = _attribute("int", "list", []),
    label = _attribute("label", "one", None),
    label_list = _attribute("label", "list", []),
    labels = _attribute("label", "one or list", []),
    output = _attribute("output", "one", None),
    output_list = _attribute("output", "list", []),
    scalar_dict = _attribute("scalar", "dict", {}),
    string = _attribute("string", "one", ""),
    string_dict = _attribute("string", "dict", {}),
    string_keyed_label_dict = _attribute("label", "dict", {}),
    string_list = _attribute("string", "list", []),
    strings = _attribute("string", "one or list", []),
    toolchain = partial(_attribute("label", "one", None), providers = [ToolchainInfo], or_string = "host"),
)

_OF_EVERY_RULE = {
    "name": attr.string(mandatory = True),
    "tags": attr.string_list(),
    # Taken so that BUILD files from Bazel load. Every target is public.
    "visibility": attr.string_list(),
}

ACTION_ATTRIBUTES = {
    "caches": attr.string_dict(),
    "env": _attribute("variable", "dict", {})(),
    "gpu": attr.strings(),
    "limits": _attribute("amount", "dict", {})(),
    "mounts": attr.string_keyed_label_dict(allow_files = True),
    "resources": _attribute("amount", "dict", {})(),
    "sccache": attr.bool(),
    "stamp": attr.bool(),
    "timeout": attr.int(default = None),
}

_OF_RULES_THAT_RUN = ACTION_ATTRIBUTES | {"toolchain": attr.toolchain(), "_default_toolchain": attr.toolchain()}

def package(default_toolchain = "host", default_visibility = None):
    """Sets the defaults of a BUILD file."""
    _default_toolchain(default_toolchain)

def toolchain_of(value):
    """What the value of an `attr.toolchain` stands for. `None` is the host."""
    return value[ToolchainInfo].toolchain if type(value) == "Target" else None

def _choose_toolchain(attributes, values):
    if values["toolchain"] != None:
        return toolchain_of(values["toolchain"])
    for name, attribute in attributes.items():
        if getattr(attribute, "gives_toolchain", False) and type(values[name]) == "Target" and _RunsIn in values[name]:
            return values[name][_RunsIn].toolchain
    return toolchain_of(values["_default_toolchain"])

def _args():
    words = []

    def add(*values):
        words.extend([value if type(value) == "File" else str(value) for value in values])
        return builder

    def add_all(*values, before_each = None, format_each = "%s"):
        items = [format_each % getattr(item, "path", item) for item in _to_list(values[-1])]
        before = [] if before_each == None else [before_each]
        return add(*(list(values[:-1] if items else []) + [word for item in items for word in before + [item]]))

    builder = struct(add = add, add_all = add_all, words = words)
    return builder

def _run(arguments = [], inputs = [], tools = [], use_default_shell_env = True, **options):
    words = [word for argument in arguments for word in getattr(argument, "words", [argument])]
    return _run_action(arguments = words, inputs = _to_list(inputs) + _to_list(tools), **options)

def _runfiles(files = [], transitive_files = None):
    files = depset(list(files) + _to_list(transitive_files))
    return struct(files = files, merge = lambda other: _runfiles(files.to_list(), other.files))

def _run_shell(command, arguments = [], **options):
    return _run(executable = "/bin/bash", arguments = ["-c", command, ""] + arguments, **options)

_ACTIONS = struct(
    archive = _archive,
    args = _args,
    build_image = _build_image,
    build_in_place = _build_in_place,
    build_ninja = _build_ninja,
    change_toolchain = _change_toolchain,
    command = _command,
    compose_image = _compose_image,
    ctest = _ctest,
    declare_directory = lambda name: _declare(name, True),
    declare_file = lambda name: _declare(name, False),
    export = _export,
    extend_toolchain = _extend_toolchain,
    fetch = _fetch,
    fetch_image = _fetch_image,
    fetch_pointed = _fetch_pointed,
    fetch_toolchain = _fetch_toolchain,
    fetch_wheels = _fetch_wheels,
    host_toolchain = _host_toolchain,
    import_ninja = _import_ninja,
    load_image = _load_image,
    place = _place,
    prepend = _prepend,
    push_image = _push_image,
    pytest = _pytest,
    run = _run,
    run_shell = _run_shell,
    serve_downloads = _serve_downloads,
    take = _take,
    test = _test,
    test_each = _test_each,
    write = _write,
)

def _one_file(target, name):
    files = target.files.to_list()
    if len(files) != 1:
        fail("`%s` needs one file, and %s has %d" % (name, target.label, len(files)))
    return files[0]

def _targets(value, shape):
    if value == None:
        return []
    if shape == "one":
        return [value]
    return value.values() if shape == "dict" else value

def _context(label, attributes, values):
    files, file, executable, outputs = {}, {}, {}, {}
    for name, attribute in attributes.items():
        value = values[name]
        if attribute.kind == "output":
            declared = [_declare(output, False) for output in _targets(value, attribute.shape)]
            outputs[name] = declared if attribute.shape == "list" else (declared or [None])[0]
        if attribute.kind != "label":
            continue
        if type(value) == "string":
            if attribute.or_string == "absolute_path":
                file[name] = _toolchain_file(value)
                executable[name], files[name] = file[name], [file[name]]
            continue
        targets = _targets(value, attribute.shape)
        for target in targets:
            if not all([needed in target for needed in getattr(attribute, "providers", [])]):
                fail("`%s` cannot take %s\nhint: that is a target of the wrong kind" % (name, target.label))
        files[name] = depset(transitive = [target.files for target in targets]).to_list()
        if getattr(attribute, "allow_single_file", False):
            file[name] = None if value == None else _one_file(value, name)
        if getattr(attribute, "executable", False):
            executable[name] = None if value == None else value[DefaultInfo].executable or _one_file(value, name)
    return struct(
        actions = _ACTIONS,
        attr = struct(**values),
        executable = struct(**executable),
        expand = _expand,
        file = struct(**file),
        files = struct(**files),
        label = label,
        output_folder = _output_folder(),
        outputs = struct(**outputs),
        runfiles = _runfiles,
    )

def files_info(files, executable = None, runfiles = None):
    """A `DefaultInfo` with all its fields."""
    return DefaultInfo(files = depset(_to_list(files)), executable = executable, runfiles = runfiles or _runfiles())

def file_target(file):
    """What the label of a file stands for."""
    return struct(providers = [files_info([file])], files = [file], executable = None, tests = [], toolchain = None, command = None)

def rule(implementation, attrs = {}, test = False, executable = False, runs_actions = True, env_of_actions = True, doc = ""):
    """Makes a rule. `implementation` takes a context, registers actions and returns providers."""
    attributes = _OF_EVERY_RULE | (_OF_RULES_THAT_RUN if runs_actions else {}) | attrs

    def analyse(label, values):
        ctx = _context(label, attributes, values)
        runs_in = [_RunsIn(toolchain = _run_in(_choose_toolchain(attributes, values)))] if runs_actions else []
        returned = implementation(ctx) or []
        returned = returned if type(returned) == "list" else [returned]
        if not all([hasattr(info, "_provider") for info in returned]):
            fail("a rule's implementation must return a list of providers")
        infos = {info._provider: info for info in runs_in + returned}

        default = infos.pop(DefaultInfo, struct())
        program = getattr(default, "executable", None)
        files = getattr(default, "files", None)
        if files == None:
            files = [] if program == None else [program]
            for name in dir(ctx.outputs):
                files += _targets(getattr(ctx.outputs, name), attributes[name].shape)
        default = files_info(files, program, getattr(default, "runfiles", None))
        needs_a_test = test and TestInfo not in infos
        if program == None and (executable or needs_a_test):
            fail("the rule has no program to run\nhint: return `DefaultInfo(executable = ...)`")
        if needs_a_test:
            step = _test(executable = program, data = default.files.to_list() + default.runfiles.files.to_list())
            infos[TestInfo] = TestInfo(tests = [struct(label = label, tags = values["tags"], step = step)])
        return struct(
            providers = [default] + infos.values(),
            files = default.files.to_list() + default.runfiles.files.to_list(),
            command = getattr(infos.get(CommandInfo), "command", None),
            executable = program,
            tests = infos[TestInfo].tests if TestInfo in infos else [],
            toolchain = getattr(infos.get(ToolchainInfo) or infos.get(_RunsIn), "toolchain", None),
        )

    def declare(*positional, **given):
        if positional:
            fail("a rule takes only named arguments\nhint: write `name = %r`" % (positional[0],))
        if runs_actions and given.get("toolchain") == None:
            given["_default_toolchain"] = _default_toolchain()
        _declare_target(declare, analyse, attributes, given, test, env_of_actions)

    return declare
