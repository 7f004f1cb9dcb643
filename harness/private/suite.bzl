"""The macro that fans one declaration out to a test target for each hardware."""

load("@rankwise_devices//:devices.bzl", "DEVICES")
load("//toolchains:hardware.bzl", "HARDWARE")
load("//toolchains:pools.bzl", "test_properties")
load(":rule.bzl", "SETTINGS", "distributed_test")

visibility("//harness/...")

_LAUNCHERS = ["fork", "mpi"]
_RUNTIME = Label("//toolchains:current_runtime")
_IS_REMOTE = Label("//toolchains:is_remote")

def distributed_suite(
        name,
        srcs,
        hardware = ["cpu"],
        world_size = 4,
        launcher = "fork",
        deps = [],
        data = [],
        env = {},
        tags = [],
        adopt = False,
        exec_properties = {},
        **kwargs):
    """Declares the test target `NAME_HARDWARE` for each hardware.

    Args:
        name: The stem of the targets' names.
        srcs: The test files. Each must hold a test.
        hardware: Any of "cpu", "cuda" and "xpu".
        world_size: The default number of ranks, and how many CPUs and devices to reserve.
        launcher: What starts the ranks: "fork" or "mpi".
        deps: Python files and libraries that the tests import.
        data: Files that the tests read, through bazel-runfiles.
        env: Environment variables, with `$(rlocationpath)` and its kin expanded.
        tags: Tags besides the hardware's.
        adopt: Whether to run files that are written on torch's own base classes.
        exec_properties: Execution properties, which add to or replace those of the pool.
        **kwargs: Attributes of every Bazel test, such as `size`, `shard_count` and `args`.
    """
    problem = _find_problem(srcs, hardware, world_size, launcher, env, tags)
    if problem:
        fail("distributed_suite(name = {}): {}".format(repr(name), problem))
    reserves_cpus = [tag for tag in tags if tag.startswith(("cpu:", "resources:cpu:"))]
    for kind in hardware:
        shortage = _shortage(kind, world_size)
        distributed_test(
            name = "{}_{}".format(name, kind),
            srcs = srcs,
            hardware = kind,
            world_size = world_size,
            launcher = launcher,
            deps = deps,
            data = data,
            env = env,
            adopt = adopt,
            exec_properties = test_properties(kind, world_size) | exec_properties,
            tags = tags + ([] if reserves_cpus else ["cpu:{}".format(_cpus(kind, world_size))]) + [kind],
            remote = select({_IS_REMOTE: True, "//conditions:default": False}),
            # A target that cannot run must not depend on a runtime, or Bazel would fetch it first.
            runtime = select({
                _IS_REMOTE: [_RUNTIME],
                "//conditions:default": [] if shortage else [_RUNTIME],
            }),
            shortage = shortage,
            **kwargs
        )

def _cpus(kind, world_size):
    # Bazel knows nothing of devices, and waiting for a lease counts towards a test's timeout.
    # Reserving the same share of the CPUs as of the devices makes Bazel do the waiting.
    if kind == "cpu" or DEVICES[kind]["count"] < world_size:
        return world_size
    return max(world_size, DEVICES[kind]["cpus"] * world_size // DEVICES[kind]["count"])

def _shortage(kind, need):
    if kind == "cpu" or DEVICES[kind]["count"] >= need:
        return ""
    devices = "1 device" if need == 1 else "{} devices".format(need)
    return DEVICES[kind]["shortage"].replace("{need}", devices)

def _find_problem(srcs, hardware, world_size, launcher, env, tags):
    choices = ", ".join(HARDWARE)
    if type(hardware) not in ("list", "tuple") or not hardware:
        return "hardware must be a list of one or more of {}; got {}".format(choices, repr(hardware))
    for index, kind in enumerate(hardware):
        if kind not in HARDWARE:
            return "unknown hardware {}; choose from {}".format(repr(kind), choices)
        if kind in hardware[:index]:
            return "hardware lists {} twice".format(repr(kind))
    if type(world_size) != "int" or world_size < 1:
        return "world_size must be an integer of 1 or more; got {}".format(repr(world_size))
    if launcher not in _LAUNCHERS:
        return "unknown launcher {}; choose from {}".format(repr(launcher), ", ".join(_LAUNCHERS))
    if not srcs:
        return "srcs is empty; list the test files"
    for tag in tags:
        if tag in HARDWARE:
            return "the tag {} selects hardware; list it in `hardware` instead".format(repr(tag))
    for variable in env if type(env) == "dict" else []:
        if variable in SETTINGS:
            return "env sets {}; use the attribute `{}` instead".format(variable, SETTINGS[variable])
    return None
