"""Compiles the allocator of CPU symmetric memory against the runtime's torch."""

load("//toolchains:runtime.bzl", "RuntimeInfo")

visibility("//harness/...")

# Each repository keeps its files unpacked beside the one file that stands for them.
_COMPILE = """\
set -eu
runtime=$(dirname "$(readlink -f "$1")")/unpacked
compiler=$(dirname "$(readlink -f "$2")")/unpacked
exec "$runtime/bin/python" -IB "$3" "$compiler/bin/x86_64-conda-linux-gnu-g++" "$4"
"""

def _allocator_impl(ctx):
    library = ctx.outputs.out
    files = [ctx.attr._runtime[RuntimeInfo].archive, ctx.file._compiler, ctx.file.recipe]
    ctx.actions.run_shell(
        command = _COMPILE,
        arguments = [file.path for file in files + [library]],
        inputs = files + [ctx.file.src],
        outputs = [library],
        mnemonic = "RankwiseAllocator",
        progress_message = "Compiling CPU symmetric memory",
        use_default_shell_env = True,
        # Only the machine that fetched them has the compiler and the runtime unpacked. Pools get
        # the small result as an input, and it may still come from a remote cache.
        execution_requirements = {"no-remote-exec": "1"},
    )
    return [DefaultInfo(files = depset([library]), runfiles = ctx.runfiles([library]))]

allocator = rule(
    implementation = _allocator_impl,
    attrs = {
        "out": attr.output(mandatory = True),
        "recipe": attr.label(allow_single_file = [".py"], mandatory = True),
        "src": attr.label(allow_single_file = [".cpp"], mandatory = True),
        "_compiler": attr.label(default = Label("@rankwise_compiler//:identity"), allow_single_file = True),
        "_runtime": attr.label(default = Label("//toolchains:current_runtime"), providers = [RuntimeInfo]),
    },
)
