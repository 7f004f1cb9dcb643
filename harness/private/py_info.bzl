"""Reads `py_library` dependencies. Bazel 9 drops the built-in PyInfo, so only this file names it."""

visibility("private")

# buildifier: disable=native-py
def python_library(target):
    """Returns a target's Python sources, and its import roots relative to the runfiles."""
    if PyInfo in target:
        return struct(sources = target[PyInfo].transitive_sources, imports = target[PyInfo].imports)
    return struct(sources = target[DefaultInfo].files, imports = depset())
