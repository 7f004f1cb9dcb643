"""Compiles a C++ part of the harness against the runtime's torch."""

load("//toolchains:runtime.bzl", "RuntimeInfo")

visibility("//harness/...")

# The runtime and the compiler have thousands of files each, so the action declares only one file of
# each as an input. The others are in `unpacked/`, beside that file in its repository.
_COMPILE = """\
set -eu
runtime=$(dirname "$(readlink -f "$1")")/unpacked
compiler=$(dirname "$(readlink -f "$2")")/unpacked
exec "$runtime/bin/python" -IB "$3" "$compiler/bin/x86_64-conda-linux-gnu-g++" "$4" "$5"
"""

def _native_library_impl(ctx):
    library = ctx.outputs.out
    files = [ctx.attr._runtime[RuntimeInfo].archive, ctx.file._compiler, ctx.file._recipe, ctx.file.src]
    ctx.actions.run_shell(
        command = _COMPILE,
        arguments = [file.path for file in files + [library]],
        inputs = files + ctx.files.hdrs,
        outputs = [library],
        mnemonic = "RankwiseCompile",
        progress_message = "Compiling %{output}",
        use_default_shell_env = True,
        # A pool's worker has no `unpacked/` folders, so the action runs on the machine that fetched
        # them. Its result may still come from a remote cache, and reaches pools as a test's input.
        execution_requirements = {"no-remote-exec": "1"},
    )
    return [DefaultInfo(files = depset([library]), runfiles = ctx.runfiles([library]))]

native_library = rule(
    implementation = _native_library_impl,
    attrs = {
        "hdrs": attr.label_list(allow_files = [".h"]),
        "out": attr.output(mandatory = True, doc = "libNAME.so beside NAME.cpp, where the harness looks for it."),
        "src": attr.label(allow_single_file = [".cpp"], mandatory = True),
        "_compiler": attr.label(default = Label("@rankwise_compiler//:identity"), allow_single_file = True),
        "_recipe": attr.label(default = Label("//harness:rankwise/_backends/compiled/recipe.py"), allow_single_file = True),
        "_runtime": attr.label(default = Label("//toolchains:current_runtime"), providers = [RuntimeInfo]),
    },
)
