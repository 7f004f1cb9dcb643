"""The test rule behind `distributed_suite`: one suite on one kind of hardware and one torch."""

load("@rankwise_hardware//:kinds.bzl", "KINDS")
load("@rankwise_python//:facts.bzl", "BAZEL_MAJOR", "PYTHONS")
load("//toolchains:hardware.bzl", "DEFAULT_BUILD", "HARDWARE", "MACHINE_VARIABLES")
load("//toolchains:requirements.bzl", "RequirementsInfo")
load("//toolchains:runtime.bzl", "RuntimeInfo")
load("//toolchains:transition.bzl", "build_of", "to_hardware", "to_runtime")
load(":launcher.bzl", "LAUNCHER_ATTRS", "import_roots", "quote", "write_launcher", "write_script")
load(":py_info.bzl", "python_library")

visibility("//harness/...")

# The rule sets each of these variables from the named attribute, so a suite's `env` must not.
SETTINGS = {
    "RANKWISE_DEVICE": "hardware",
    "RANKWISE_LAUNCHER": "launcher",
    "RANKWISE_MAX_WORLD_SIZE": "world_size",
    "RANKWISE_WORLD_SIZE": "world_size",
}

# The runtimes are for x86-64 Linux, but a platform that names no system must be accepted too.
# Starlark can only ask whether a platform has a given constraint, so these are the ones to refuse.
_FOREIGN = (
    ["os:" + name for name in "android freebsd ios netbsd none openbsd osx qnx wasi windows".split(" ")] +
    ["cpu:" + name for name in "aarch32 aarch64 armv7 mips64 ppc riscv32 riscv64 s390x wasm32 wasm64 x86_32".split(" ")]
)

# Bazel 9 runs a test only on an execution platform that has every constraint of the target platform,
# and none has such constraints as `xpu_constraint`. This prefers such a platform, but needs none.
_TEST_GROUP = {} if BAZEL_MAJOR < 9 else {"test": exec_group(toolchains = [
    config_common.toolchain_type("@bazel_tools//tools/test:default_test_toolchain_type", mandatory = False),
])}

def _refusal(ctx):
    """Returns the message that the target must fail with, or "" if its tests can run."""
    for foreign in ctx.attr._foreign:
        if ctx.target_platform_has_constraint(foreign[platform_common.ConstraintValueInfo]):
            return (
                "rankwise's runtimes are for x86-64 Linux, but the platform {} has {}. Choose another with " +
                "--platforms, or leave this suite out on that one with `target_compatible_with`."
            ).format(ctx.fragments.platform.platform, foreign.label)
    return "" if ctx.attr.runtime else ctx.attr.shortage

def _rerun_command(ctx):
    label = str(ctx.label) if ctx.label.workspace_name else str(ctx.label).lstrip("@")
    if ctx.attr._harness.label.workspace_name:
        # Another repository need not have our wrapper or our configs.
        words = ["bazel", "test", label]
        if ctx.attr.hardware != "cpu":
            # The default filters would leave the target out, even though it is named.
            words += ["--build_tag_filters=", "--test_tag_filters="]
        if ctx.attr.simulated:
            words.append("--{}".format(Label("//toolchains:simulate")))
        if ctx.attr.dry_run:
            words.append("--{}".format(Label("//toolchains:dry_run")))
    else:
        words = ["./bazelw", "test", label, "--config=" + ("dry" if ctx.attr.dry_run else ctx.attr.hardware)]
        if ctx.attr.simulated and not ctx.attr.dry_run:
            words.append("--config=sim")
        if ctx.attr.remote:
            words.append("--config=remote")
    override = ctx.attr.runtime[0][RuntimeInfo].override
    if override:
        words.append("--repo_env=" + override)
    return " ".join([quote(word) for word in words])

def _identity(ctx):
    """Returns variables that the launcher forces, so that --test_env cannot swap the hardware."""
    identity = {"RANKWISE_DEVICE": ctx.attr.hardware, "RANKWISE_SIMULATE": "1" if ctx.attr.simulated else "0"}
    if ctx.attr.dry_run:
        identity["RANKWISE_DRY_RUN"] = "1"
    if ctx.attr.device_model:
        identity["RANKWISE_DEVICE_MODEL"] = ctx.attr.device_model
    identity["RANKWISE_PIP_HUB"] = ctx.attr.runtime[0][RuntimeInfo].hub
    if ctx.attr.torch_build != DEFAULT_BUILD:
        identity["RANKWISE_TORCH_BUILD"] = ctx.attr.torch_build
    return identity

def _check_python_version(ctx):
    fixed = PYTHONS.get(build_of(ctx.attr))
    if fixed and ctx.attr.python_version and not (ctx.attr.python_version + ".").startswith(fixed + "."):
        fail("python_version is {}, but this runtime has Python {}. Drop the attribute, or run on your own toolchain with pip_hub().".format(ctx.attr.python_version, fixed))

def _installed_requirements(ctx):
    """Returns the folder with the suite's PyPI packages, in a list that is empty if it has none."""
    if not ctx.attr.requirements:
        return []
    installed = ctx.attr.installed[0][RequirementsInfo]
    locked = installed.suites.get(ctx.attr.suite)
    bazel = "bazel" if ctx.attr._harness.label.workspace_name else "./bazelw"
    command = "{} run {}_lock".format(bazel, ctx.attr.suite)
    if not locked or sorted(locked["requirements"]) != sorted(ctx.attr.requirements):
        fail("rankwise.lock.json lacks the present requirements of {}; run `{}`".format(ctx.attr.suite, command))
    if not locked["folder"]:
        fail("{0} is not locked for this runtime's Python {1}; run `{2} -- --python {1}`".format(ctx.attr.suite, installed.python, command))
    return [installed.folders[locked["folder"]]]

def _measured_files(ctx):
    """Returns the plain files in `deps` that --instrumentation_filter takes. A library lists its own."""
    files = []
    for dependency in ctx.attr.deps:
        # Bazel applies the filter only to rules, so a file goes with the suite that lists it.
        is_file = InstrumentedFilesInfo not in dependency and not dependency.label.workspace_name
        if ctx.coverage_instrumented() if is_file else ctx.coverage_instrumented(dependency):
            files += [file for file in dependency[DefaultInfo].files.to_list() if file.extension == "py"]
    return files

def _inherited_variables(ctx):
    # Only a test on this machine's own devices inherits its masks. On a pool, the worker sets them.
    if ctx.attr.hardware == "cpu" or ctx.attr.remote or ctx.attr.simulated:
        return []
    variables = MACHINE_VARIABLES + KINDS[ctx.attr.hardware]["variables"]
    return [name for name in variables if name not in ctx.attr.env]

def _allocation(ctx):
    # Inside a Slurm allocation, a test's nodes are its hosts. A pool's worker is in none of ours.
    names = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID", "SLURM_JOB_NUM_NODES"]
    return [] if ctx.attr.remote else [name for name in names if name not in ctx.attr.env]

def _environment(ctx):
    environment = {
        name: ctx.expand_location(value, ctx.attr.data + ctx.attr.deps)
        for name, value in ctx.attr.env.items()
    }
    environment.update({name: str(getattr(ctx.attr, source)) for name, source in SETTINGS.items()})
    if ctx.attr.hardware == "cpu":
        # Ranks share CPUs, so a test may ask for more than the reservation.
        environment.pop("RANKWISE_MAX_WORLD_SIZE")
    if ctx.attr.adopt:
        environment["RANKWISE_ADOPT"] = "1"
    if ctx.attr.max_skips >= 0:
        environment["RANKWISE_MAX_SKIPS"] = str(ctx.attr.max_skips)
    if ctx.attr.checks:
        environment["RANKWISE_CHECKS"] = ctx.attr.checks
    if ctx.attr.seeds:
        environment["RANKWISE_SEEDS"] = ctx.attr.seeds
    if ctx.attr.nodes > 1:
        environment["RANKWISE_NODES"] = str(ctx.attr.nodes)
    environment.update(_identity(ctx))

    # A pool's worker reads this to mount the runtime that it has unpacked already.
    environment["RANKWISE_RUNTIME_DIGEST"] = ctx.attr.runtime[0][RuntimeInfo].digest

    # A bundle records and replays the variables that the target declares.
    environment["RANKWISE_TARGET_ENV"] = ",".join(ctx.attr.env.keys())
    environment["RANKWISE_RERUN"] = _rerun_command(ctx)
    return environment

def _distributed_test_impl(ctx):
    refusal = _refusal(ctx)
    if refusal:
        script = write_script(ctx, ctx.file._refusal, {"message": quote(refusal)})
        return [DefaultInfo(executable = script)]
    if not ctx.files.srcs:
        fail("srcs holds no files; list the test files")
    _check_python_version(ctx)

    runtime = ctx.attr.runtime[0][RuntimeInfo]
    libraries = ctx.attr.deps + ctx.attr.support
    folders = _installed_requirements(ctx)
    sources = depset(transitive = [python_library(library).sources for library in libraries] + [folder.files for folder in folders])
    arguments = ["-m", "rankwise._bazel"] + [source.short_path for source in ctx.files.srcs] + ["--"]
    roots = [ctx.workspace_name] + import_roots(ctx, libraries) + [folder.root for folder in folders]
    script = write_launcher(ctx, runtime, roots, arguments, _identity(ctx))

    # A bundle stores these locks, so that `rankwise repro` can install the runtime elsewhere.
    locks = [lock for lock in ctx.files._locks if lock.basename in ("cpu.json", ctx.attr.hardware + ".json")]
    runfiles = ctx.runfiles(ctx.files.srcs + ctx.files.data + ctx.files.pytest_configurations + ctx.files._harness + locks, sources).merge_all([
        target[DefaultInfo].default_runfiles
        for target in ctx.attr.runtime + libraries + ctx.attr.data
    ])
    return [
        DefaultInfo(executable = script, runfiles = runfiles),
        coverage_common.instrumented_files_info(
            ctx,
            source_attributes = ["srcs"],
            dependency_attributes = ["deps"],
            extensions = ["py"],
            metadata_files = _measured_files(ctx),
        ),
        RunEnvironmentInfo(
            environment = _environment(ctx),
            inherited_environment = ctx.attr.env_inherit + _inherited_variables(ctx) + _allocation(ctx),
        ),
    ]

distributed_test = rule(
    implementation = _distributed_test_impl,
    test = True,
    exec_groups = _TEST_GROUP,
    fragments = ["platform"],
    attrs = LAUNCHER_ATTRS | {
        "adopt": attr.bool(),
        "checks": attr.string(),
        "data": attr.label_list(allow_files = True, cfg = to_hardware),
        "deps": attr.label_list(allow_files = [".py"], cfg = to_runtime),
        "device_model": attr.string(),
        "dry_run": attr.bool(),
        "env": attr.string_dict(),
        "env_inherit": attr.string_list(),
        "hardware": attr.string(values = KINDS.keys(), mandatory = True),
        "installed": attr.label_list(providers = [RequirementsInfo], cfg = to_runtime),
        "launcher": attr.string(mandatory = True),
        "max_skips": attr.int(default = -1),
        "nodes": attr.int(default = 1),
        "pytest_configurations": attr.label_list(
            doc = "The package's own. They are not added to `data`, which may list them already.",
            allow_files = True,
        ),
        "python_version": attr.string(),
        "remote": attr.bool(),
        "requirements": attr.string_list(),
        "runtime": attr.label_list(
            doc = "The runtime, or nothing if the target can only report its `shortage`.",
            providers = [RuntimeInfo],
            cfg = to_runtime,
        ),
        "seeds": attr.string(),
        "shortage": attr.string(),
        "simulated": attr.bool(),
        "srcs": attr.label_list(allow_files = [".py"], mandatory = True),
        "suite": attr.string(doc = "The label of the suite, by which the lock knows it."),
        "support": attr.label_list(
            doc = "What the hardware itself needs: the simulator, or a vendor's plug-in.",
            allow_files = True,
            cfg = to_runtime,
        ),
        "torch_build": attr.string(default = DEFAULT_BUILD),
        "world_size": attr.int(mandatory = True),
        "_foreign": attr.label_list(default = [Label("@platforms//" + name) for name in _FOREIGN]),
        "_locks": attr.label_list(
            default = [Label("//third_party:locks/{}.json".format(kind)) for kind in HARDWARE],
            allow_files = True,
        ),
        "_refusal": attr.label(default = Label(":refusal.sh.tpl"), allow_single_file = True),
    },
)
