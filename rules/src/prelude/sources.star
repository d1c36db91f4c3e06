"""Sources from outside the workspace, pinned in the lock file."""

# Without fuzz, which can put a change in the wrong place. $1 is the levels of folders to try stripping.
_PATCH = """
levels=$1; shift
for file; do
  for level in $levels; do
    if patch --dry-run -f -F0 -s -p$level -i "$file" >/dev/null 2>&1; then break; fi
    level=${levels%% *}
  done
  patch --no-backup-if-mismatch -f -F0 -p$level -i "$file" || { echo "$file does not apply"; exit 1; }
done
"""

def _patched(ctx, folder):
    if not ctx.files.patches:
        return folder
    step = ctx.actions.run_shell(
        command = _PATCH,
        arguments = ["1 0" if ctx.attr.patch_strip == None else str(ctx.attr.patch_strip)] + ctx.files.patches,
        inputs = [folder] + ctx.files.patches,
        working_folder = folder.path,
        show_output = "never",
        hints = {"patch: command not found": "install `patch`"},
        mnemonic = "patch",
        progress_message = folder.short_path,
    )
    return ctx.actions.take(step, folder)

def _source_rule(name, attrs):
    """The rule's own attributes are the fields of its pin."""

    def implementation(ctx):
        source = {"rule": name} | {field: getattr(ctx.attr, field) for field in attrs}
        if "sha256" in source:
            source["sha256"] = source["sha256"].lower()
        folder = ctx.actions.fetch(source, strip_prefix = ctx.attr.strip_prefix, exclude = ctx.attr.exclude)
        return [files_info([_patched(ctx, folder)])]

    return rule(implementation, runs_actions = False, attrs = attrs | {
        "exclude": attr.string_list(),
        "patch_strip": attr.int(default = None),
        "patches": attr.label_list(allow_files = True),
        "strip_prefix": attr.string(default = None),
    })

debian_source = _source_rule("debian_source", {
    "components": attr.string_list(),
    "package": attr.string(mandatory = True),
    "suite": attr.string(mandatory = True),
    "version": attr.string(),
})

git_repository = _source_rule("git_repository", {
    "ref": attr.string(default = "HEAD"),
    "remote": attr.string(mandatory = True),
    "submodules": attr.bool(),
})

http_archive = _source_rule("http_archive", {
    "sha256": attr.string(),
    "urls": attr.string_list(mandatory = True),
})

def _http_file(ctx):
    # The pin is that of an archive at the same address, since both are the same bytes.
    source = {"rule": "http_archive", "sha256": ctx.attr.sha256.lower(), "urls": ctx.attr.urls}
    return [files_info([ctx.actions.fetch(source, unpack = False)])]

http_file = rule(_http_file, runs_actions = False, attrs = {
    "sha256": attr.string(),
    "urls": attr.string_list(mandatory = True),
})

pypi_source = _source_rule("pypi_source", {
    "package": attr.string(mandatory = True),
    "version": attr.string(mandatory = True),
})

def _pointer_files(ctx):
    is_dvc = ctx.attr.format == "dvc" or (not ctx.attr.format and all([file.extension == "dvc" for file in ctx.files.srcs]))
    return [files_info(ctx.actions.fetch_pointed(ctx.files.srcs, is_dvc, ctx.attr.remote))]

pointer_files = rule(_pointer_files, runs_actions = False, attrs = {
    "format": attr.string(values = ["", "dvc", "lfs", "git-lfs"]),
    "remote": attr.string(mandatory = True),
    "srcs": attr.label_list(mandatory = True, allow_files = True),
})
