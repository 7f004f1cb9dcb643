"""The `rankwise` command line as a Bazel executable."""

load("//toolchains:hardware.bzl", "to_hardware")
load("//toolchains:runtime.bzl", "RuntimeInfo")
load(":launcher.bzl", "LAUNCHER_ATTRS", "write_launcher")

visibility("//")

def _rankwise_command_impl(ctx):
    runtime = ctx.attr.runtime[0]
    script = write_launcher(ctx, runtime[RuntimeInfo], [], ["-m", "rankwise"])
    runfiles = ctx.runfiles(ctx.files._harness).merge(runtime[DefaultInfo].default_runfiles)
    return [DefaultInfo(executable = script, runfiles = runfiles)]

rankwise_command = rule(
    implementation = _rankwise_command_impl,
    executable = True,
    attrs = LAUNCHER_ATTRS | {
        "hardware": attr.string(default = "cpu"),
        "runtime": attr.label(
            default = Label("//toolchains:current_runtime"),
            providers = [RuntimeInfo],
            cfg = to_hardware,
        ),
    },
)
