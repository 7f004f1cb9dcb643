"""The rule behind `SUITE_lock`, which pins a suite's PyPI requirements in rankwise.lock.json."""

load(":launcher.bzl", "quote", "runfiles_path", "write_script")

visibility("private")

def _requirements_lock_impl(ctx):
    suite = {"suite": ctx.attr.suite, "torches": ctx.attr.torches, "wanted": ctx.attr.requirements}
    script = write_script(ctx, ctx.file._template, {
        "project": quote(runfiles_path(ctx, ctx.file._project)),
        "with_arguments": "lock --suite " + quote(json.encode(suite)),
    })
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles([ctx.file._project]))]

requirements_lock = rule(
    implementation = _requirements_lock_impl,
    executable = True,
    attrs = {
        "requirements": attr.string_list(),
        "suite": attr.string(),
        "torches": attr.string_list(doc = "The runtimes. A label would make Bazel fetch each."),
        "_project": attr.label(default = Label("//:pyproject.toml"), allow_single_file = True),
        "_template": attr.label(default = Label(":provision.sh.tpl"), allow_single_file = True),
    },
)
