"""The macro that fans one declaration out to a test target for each hardware and torch."""

load("@rankwise_hardware//:kinds.bzl", "BUILDS")
load("//toolchains:hardware.bzl", "DEFAULT_BUILD")
load("//toolchains:pools.bzl", "route", "without_routing")
load(":kinds.bzl", "plugin_labels", "reserved_cpus", "shortage", "why_not_simulated")
load(":lock.bzl", "requirements_lock")
load(":problems.bzl", "find_problem", "model_request")
load(":rule.bzl", "distributed_test")

visibility("//harness/...")

_RUNTIME = Label("//toolchains:current_runtime")
_REQUIREMENTS = Label("//toolchains:current_requirements")
_IS_DRY_RUN = Label("//toolchains:is_dry_run")
_IS_REMOTE = Label("//toolchains:is_remote")
_IS_SIMULATED = Label("//toolchains:is_simulated")
_IS_SIMULATED_REMOTE = Label("//toolchains:is_simulated_and_remote")
_SIMULATORS = {"cuda": Label("//harness:cuda_simulator"), "xpu": Label("//harness:simulator")}
_REAL_DEVICES = Label("//toolchains:real_devices")
_PYTEST_CONFIGURATIONS = ["pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg"]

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
        can_simulate = True,
        max_skips = None,
        checks = None,
        seeds = None,
        nodes = 1,
        requirements = [],
        torch_builds = None,
        device_model = {},
        pool = {},
        python_version = "",
        **kwargs):
    """Declares the test target `NAME_HARDWARE` for each hardware, and `NAME_HARDWARE_BUILD` for each torch build.

    Args:
        name: The stem of the targets' names.
        srcs: The test files. Each must hold a test.
        hardware: The names of rankwise's kinds of hardware, or of added ones.
        world_size: The default number of ranks, and how many CPUs and devices to reserve.
        launcher: What starts the ranks: "fork" or "mpi".
        deps: Python files and libraries that the tests import.
        data: Files that the tests read, through bazel-runfiles.
        env: Environment variables, with `$(rlocationpath)` and its kin expanded.
        tags: Tags besides the hardware's.
        adopt: Whether to run files that are written on torch's own base classes.
        exec_properties: Execution properties, which add to or replace those of the pool.
        can_simulate: False for tests of real kernels, which a simulated run reports as skipped.
        max_skips: How many tests may skip before the target is red. The default is any but all.
        checks: How the ranks' operations are compared: "off", "default" or "strict".
        seeds: Whether the ranks' generators get the "same" seed or "distinct" ones.
        nodes: How many simulated nodes the ranks are spread over, unless a test names its own.
        requirements: PyPI requirements. Running the target `NAME_lock` pins them.
        torch_builds: The names of the builds to test, "default" among them. The default is all.
        device_model: For some hardware, the model or the least capability of its devices.
        pool: For some hardware, the pool that runs its targets.
        python_version: The version of your own Python toolchain to run on, as in `py_test`.
        **kwargs: Attributes of every Bazel test, such as `size`, `shard_count` and `args`.
    """
    problem = find_problem(struct(
        checks = checks,
        device_model = device_model,
        env = env,
        hardware = hardware,
        launcher = launcher,
        max_skips = max_skips,
        nodes = nodes,
        pool = pool,
        requirements = requirements,
        seeds = seeds,
        shard_count = kwargs.get("shard_count"),
        srcs = srcs,
        tags = tags,
        torch_builds = torch_builds,
        world_size = world_size,
    ))
    if problem:
        fail("distributed_suite(name = {}): {}".format(repr(name), problem))
    suite = "{}//{}:{}".format(native.repository_name().removesuffix("@"), native.package_name(), name)
    builds = [build for build in BUILDS if torch_builds == None or build["name"] in torch_builds]
    if requirements:
        requirements_lock(
            name = name + "_lock",
            requirements = requirements,
            suite = suite,
            # Simulated devices are on the cpu runtimes.
            torches = [build["torch"] or build["wheel"] for build in builds if build["hardware"] in ["cpu"] + list(hardware)],
            tags = ["manual"],
        )
    reserves_cpus = [tag for tag in tags if tag.startswith(("cpu:", "resources:cpu:"))]
    compatible_with = kwargs.pop("target_compatible_with", [])
    for build in [build for build in builds if build["hardware"] in hardware]:
        kind, is_default = build["hardware"], build["name"] == DEFAULT_BUILD
        left_out = kind != "cpu" and not can_simulate
        no_simulation = "" if left_out else why_not_simulated(kind, build["name"])
        simulates = kind != "cpu" and not left_out and not no_simulation
        model = model_request(device_model.get(kind, ""))
        real = route(kind, world_size, pool.get(kind, ""), model)
        on_cpus = route("cpu", world_size, pool.get("cpu", ""))
        properties = real.properties | (without_routing(exec_properties) if real.problem else exec_properties)
        reservation = [] if reserves_cpus else ["cpu:{}".format(reserved_cpus(kind, world_size))]
        obstacles = {
            _IS_REMOTE: real.problem,
            _IS_SIMULATED: no_simulation,
            _IS_SIMULATED_REMOTE: no_simulation or on_cpus.problem,
            "//conditions:default": shortage(kind, world_size, is_default and not build["hub"]),
        }
        distributed_test(
            name = "_".join([name, kind] if is_default else [name, kind, build["name"]]),
            srcs = srcs,
            hardware = kind,
            torch_build = build["name"],
            device_model = model,
            world_size = world_size,
            launcher = launcher,
            deps = deps,
            data = data,
            pytest_configurations = native.glob(_PYTEST_CONFIGURATIONS, allow_empty = True),
            env = env,
            adopt = adopt,
            max_skips = max_skips,
            checks = checks,
            seeds = seeds,
            nodes = nodes,
            requirements = requirements,
            python_version = python_version,
            suite = suite,
            exec_properties = _if_simulated(properties if kind == "cpu" else on_cpus.properties | without_routing(exec_properties), properties),
            tags = tags + reservation + [kind, "rankwise-" + kind, "torch-" + build["name"]],
            remote = select({_IS_REMOTE: True, "//conditions:default": False}),
            simulated = _if_simulated(simulates, False),
            dry_run = select({_IS_DRY_RUN: simulates and kind == "cuda", "//conditions:default": False}),
            target_compatible_with = _without_hardware(compatible_with, kind) + _if_simulated([_REAL_DEVICES] if left_out else [], []),
            support = _if_simulated([_SIMULATORS[kind]] if simulates else [], []) + plugin_labels(kind),
            runtime = _unless(obstacles, [_RUNTIME]),
            installed = _unless(obstacles, [_REQUIREMENTS] if requirements else []),
            shortage = select(obstacles),
            **kwargs
        )

def _without_hardware(constraints, kind):
    """Drops the target's own hardware from the user's `target_compatible_with`.

    Only the target's dependencies are configured for its hardware. The target itself has the flags
    of the command line, so Bazel would find the constraint unmet and skip the target.
    """
    if type(constraints) != "list":
        return constraints
    own = Label("//toolchains:" + kind)
    return [each for each in constraints if native.package_relative_label(each) != own]

def _unless(obstacles, labels):
    """Drops `labels` where the target cannot run, or Bazel would fetch a runtime only to fail."""
    return select({condition: [] if obstacle else labels for condition, obstacle in obstacles.items()})

def _if_simulated(then, otherwise):
    if then == otherwise:
        return then
    return select({_IS_SIMULATED: then, "//conditions:default": otherwise})
