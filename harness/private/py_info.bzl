"""Reads a dependency of a suite, which may be a `py_library` or a plain Python file."""

load("@rankwise_python//:provider.bzl", "PY_INFO")

visibility("private")

def python_library(target):
    """Returns a target's Python sources, and its import roots relative to the runfiles."""
    if PY_INFO in target:
        return struct(sources = target[PY_INFO].transitive_sources, imports = target[PY_INFO].imports)
    return struct(sources = target[DefaultInfo].files, imports = depset())
