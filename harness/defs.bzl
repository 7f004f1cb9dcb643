"""rankwise's public Bazel rules. docs/bazel.md is their manual."""

load("//harness/private:suite.bzl", _distributed_suite = "distributed_suite")

distributed_suite = _distributed_suite
