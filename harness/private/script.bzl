"""A shell script as an executable. Bazel's own sh_binary needs a C++ toolchain."""

visibility("private")

def _script_impl(ctx):
    executable = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(template = ctx.file.src, output = executable, is_executable = True)
    return [DefaultInfo(executable = executable)]

script = rule(
    implementation = _script_impl,
    executable = True,
    attrs = {"src": attr.label(allow_single_file = [".sh"], mandatory = True)},
)
