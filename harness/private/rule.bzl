"""The test rule behind `distributed_suite`: one suite on one hardware."""

load("//toolchains:hardware.bzl", "DEVICE_VARIABLES", "HARDWARE", "to_hardware")
load("//toolchains:runtime.bzl", "RuntimeInfo")
load(":launcher.bzl", "LAUNCHER_ATTRS", "quote", "repository_directory", "write_launcher", "write_script")
load(":py_info.bzl", "python_library")

visibility("//harness/...")

# The harness's settings that the rule owns, and the attribute that gives each.
SETTINGS = {
    "RANKWISE_DEVICE": "hardware",
    "RANKWISE_LAUNCHER": "launcher",
    "RANKWISE_MAX_WORLD_SIZE": "world_size",
    "RANKWISE_WORLD_SIZE": "world_size",
}

def _rerun_command(ctx):
    label = quote(str(ctx.label).lstrip("@") if not ctx.label.workspace_name else str(ctx.label))
    if ctx.attr._harness.label.workspace_name:
        # Another repository need not have our wrapper or our configs.
        return "bazel test " + label
    remote = " --config=remote" if ctx.attr.remote else ""
    return "./bazelw test {} --config={}{}".format(label, ctx.attr.hardware, remote)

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

    # A pool's worker reads this to mount the runtime that it has unpacked already.
    environment["RANKWISE_RUNTIME_DIGEST"] = ctx.attr.runtime[0][RuntimeInfo].digest

    # A bundle records and replays the variables that the target declares.
    environment["RANKWISE_TARGET_ENV"] = ",".join(ctx.attr.env.keys())
    environment["RANKWISE_RERUN"] = _rerun_command(ctx)
    return environment

def _distributed_test_impl(ctx):
    if not ctx.attr.runtime:
        script = write_script(ctx, ctx.file._refusal, {"message": quote(ctx.attr.shortage)})
        return [DefaultInfo(executable = script)]
    if not ctx.files.srcs:
        fail("srcs holds no files; list the test files")

    runtime = ctx.attr.runtime[0][RuntimeInfo]
    libraries = [python_library(dep) for dep in ctx.attr.deps]
    sources = depset(transitive = [library.sources for library in libraries])
    import_roots = (
        [ctx.workspace_name] +
        depset(transitive = [library.imports for library in libraries]).to_list() +
        [repository_directory(ctx, target.label) for target in [ctx] + ctx.attr.deps]
    )
    arguments = ["-m", "rankwise._bazel"] + [source.short_path for source in ctx.files.srcs] + ["--"]

    # However the script is started, a target never passes on another kind of hardware.
    script = write_launcher(ctx, runtime, import_roots, arguments, {"RANKWISE_DEVICE": ctx.attr.hardware})

    # With these, a bundle can install its runtime on another machine.
    locks = [lock for lock in ctx.files._locks if lock.basename in ("cpu.json", ctx.attr.hardware + ".json")]
    runfiles = ctx.runfiles(ctx.files.srcs + ctx.files.data + ctx.files._harness + locks, sources).merge_all([
        target[DefaultInfo].default_runfiles
        for target in ctx.attr.runtime + ctx.attr.deps + ctx.attr.data
    ])

    # On a pool, the worker decides which devices a test gets.
    sees_our_devices = ctx.attr.hardware != "cpu" and not ctx.attr.remote
    return [
        DefaultInfo(executable = script, runfiles = runfiles),
        coverage_common.instrumented_files_info(
            ctx,
            source_attributes = ["srcs", "deps"],
            dependency_attributes = ["deps"],
            extensions = ["py"],
        ),
        RunEnvironmentInfo(
            environment = _environment(ctx),
            inherited_environment = ctx.attr.env_inherit + (DEVICE_VARIABLES if sees_our_devices else []),
        ),
    ]

distributed_test = rule(
    implementation = _distributed_test_impl,
    test = True,
    attrs = LAUNCHER_ATTRS | {
        "adopt": attr.bool(),
        "data": attr.label_list(allow_files = True, cfg = to_hardware),
        "deps": attr.label_list(allow_files = [".py"], cfg = to_hardware),
        "env": attr.string_dict(),
        "env_inherit": attr.string_list(),
        "hardware": attr.string(values = HARDWARE, mandatory = True),
        "launcher": attr.string(mandatory = True),
        "remote": attr.bool(),
        "runtime": attr.label_list(
            doc = "The runtime, or nothing if the target can only report its `shortage`.",
            providers = [RuntimeInfo],
            cfg = to_hardware,
        ),
        "shortage": attr.string(),
        "srcs": attr.label_list(allow_files = [".py"], mandatory = True),
        "world_size": attr.int(mandatory = True),
        "_locks": attr.label_list(
            default = [Label("//third_party:locks/{}.json".format(kind)) for kind in HARDWARE],
            allow_files = True,
        ),
        "_refusal": attr.label(default = Label(":refusal.sh.tpl"), allow_single_file = True),
    },
)
