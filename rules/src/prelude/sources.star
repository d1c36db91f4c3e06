"""Sources from outside the workspace, pinned in the lock file."""

pypi_source = rule(
    lambda ctx: [files_info([ctx.actions.fetch_pypi(ctx.attr.package, ctx.attr.version, ctx.attr.strip_prefix)])],
    attrs = {
        "package": attr.string(mandatory = True),
        "strip_prefix": attr.string(default = None),
        "version": attr.string(mandatory = True),
    },
    runs_actions = False,
)
