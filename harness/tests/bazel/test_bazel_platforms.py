"""A suite keeps the user's platform, and our rules never skip one that the user did not exclude."""

import json
import re
from functools import partial

SOURCE = """
    import os
    def test_files():
        assert {"ours.txt", "tool.txt", "cpu.txt"} <= set(os.listdir("own"))
    def test_the_configuration_beside_the_tests_is_obeyed(pytestconfig):
        assert pytestconfig.getini("empty_parameter_set_mark") == "fail_at_collect"
"""
TOOL = """
    def _tool(ctx):
        return [platform_common.ToolchainInfo(files = depset(ctx.files.srcs))]
    tool = rule(_tool, attrs = {"srcs": attr.label_list(allow_files = True)})
    def _user(ctx):
        return [DefaultInfo(files = ctx.toolchains["//own:type"].files)]
    user = rule(_user, toolchains = ["//own:type"])
"""
BUILD = """
    load("//harness:defs.bzl", "distributed_suite")
    load(":tool.bzl", "tool", "user")
    constraint_setting(name = "site")
    constraint_value(name = "lab", constraint_setting = ":site")
    platform(name = "bare", constraint_values = [":lab"])
    platform(name = "gpu", parents = ["@platforms//host"],
             constraint_values = [":lab", "//toolchains:cuda_constraint"])
    platform(name = "arm", constraint_values = [":lab", "@platforms//cpu:arm64"])
    toolchain_type(name = "type")
    tool(name = "tool", srcs = ["tool.txt"])
    toolchain(name = "chain", toolchain = ":tool", toolchain_type = ":type",
              target_compatible_with = [":lab"])
    user(name = "user")
    config_setting(name = "lab_cuda", constraint_values = [":lab", "//toolchains:cuda"])
    filegroup(name = "library", target_compatible_with = [":lab"],
              srcs = select({":lab": ["ours.txt"]}) + select({
                  "//toolchains:cpu": ["cpu.txt"],
                  "//toolchains:cuda": ["cuda.txt"],
                  "//toolchains:xpu": ["xpu.txt"],
              }) + select({":lab_cuda": ["both.txt"], "//conditions:default": []}))
    filegroup(name = "kernels", srcs = ["kernels.txt"],
              target_compatible_with = ["//toolchains:cuda"])
    distributed_suite(name = "probe", srcs = ["probe.py"], world_size = 1,
                      data = [":library", ":user", "pyproject.toml"],
                      target_compatible_with = [":lab"])
    distributed_suite(name = "probe", srcs = ["probe.py"], hardware = ["cuda"],
                      data = [":library", ":kernels"],
                      target_compatible_with = [":lab", "//toolchains:cuda"])
"""
DATA = ["ours.txt", "tool.txt", "cpu.txt", "cuda.txt", "xpu.txt", "both.txt", "kernels.txt"]
FILES = {"BUILD.bazel": BUILD, "tool.bzl": TOOL, **dict.fromkeys(DATA, "")}
FILES["pyproject.toml"] = "[project]"
# This one is not in `data`, so the macro must find it.
FILES["tox.ini"] = "[pytest]\nempty_parameter_set_mark = fail_at_collect"
CHAIN = "--extra_toolchains=//own:chain"


def test_a_suite_runs_on_the_users_platform_or_says_why_not(workspace):
    targets = workspace.package("own", SOURCE, files=FILES)
    log = workspace.bazel("test", targets, "--platforms=//own:bare", CHAIN, "--config=cpu")
    assert re.search(r"probe_cpu +PASSED", log)
    log = workspace.bazel("test", targets, "--platforms=//own:arm", CHAIN, code=3)
    assert re.search(r"are for x86-64 Linux, but the platform \S*//own:arm has \S*aarch64", log)


def test_dependencies_see_the_users_platform_and_the_suites_hardware(workspace):
    workspace.package("own", SOURCE, files=FILES)
    files = "[f.basename for f in target.default_runfiles.files.to_list()]"
    show = f"--starlark:expr=target.label.name + ' ' + json.encode({files})"
    query = ["cquery", "//own:probe_cpu + //own:probe_cuda", "--output=starlark", show, CHAIN]
    # No device is missing on a pool, and the cuda runtime is too large to fetch.
    query += ["--config=all", "--//toolchains:remote", "--repo_env=RANKWISE_TORCH=cpu"]
    for platform in ("bare", "gpu"):
        log = workspace.bazel(*query, f"--platforms=//own:{platform}")
        found = re.findall(r"^(probe_\w+) (\[.*)", log, re.M)
        assert {name: set(json.loads(listed)) & set(DATA) for name, listed in found} == {
            "probe_cpu": {"ours.txt", "tool.txt", "cpu.txt"},
            "probe_cuda": {"ours.txt", "cuda.txt", "both.txt", "kernels.txt"},
        }


def test_what_cannot_be_simulated_is_red(workspace, request):
    path = workspace.root / "WORKSPACE"
    request.addfinalizer(partial(path.write_text, path.read_text()))
    added = """rankwise_repositories(
        hardware = [hardware(name = "toy", torch = "cpu")],
        torch_builds = [torch_build(name = "new", hardware = "xpu", torch = "cpu")],
    )"""
    text = path.read_text().replace("rankwise_repositories()", added)
    loaded = '"rankwise_repositories"'
    path.write_text(text.replace(loaded, f'{loaded}, "hardware", "torch_build"'))
    workspace.package("unsimulated", "def test_a(): pass", 'hardware = ["toy", "xpu"]')
    targets = ["//unsimulated:probe_toy", "//unsimulated:probe_xpu_new"]
    log = workspace.bazel("test", *targets, "--config=all", "--config=sim", code=3)
    assert "toy: rankwise has no simulator for this hardware" in log
    assert "xpu: simulated devices need a cpu build of torch named new" in log
