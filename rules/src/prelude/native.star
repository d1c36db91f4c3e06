"""Macros written for Bazel reach the built-in rules through this."""

native = struct(
    alias = alias,
    filegroup = filegroup,
    genrule = genrule,
    glob = glob,
    package_name = package_name,
    test_suite = test_suite,
)
