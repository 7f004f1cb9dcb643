"""Checks what `distributed_suite` declares, without running it."""

_SeenInfo = provider("What a test target looks like from inside.", fields = ["facts"])

def _inspect_impl(target, ctx):
    environment = target[RunEnvironmentInfo].environment if RunEnvironmentInfo in target else {}
    runfiles = target[DefaultInfo].default_runfiles.files.to_list()
    return [_SeenInfo(facts = (
        ["tag " + tag for tag in ctx.rule.attr.tags] +
        ["env {}={}".format(name, value) for name, value in environment.items()] +
        ["file " + file.basename for file in runfiles] +
        ["shortage " + ctx.rule.attr.shortage]
    ))]

_inspect = aspect(implementation = _inspect_impl)

# Under --config=remote no device is missing, so analysing an accelerator target would fetch its
# runtime. This transition keeps the tests local, whatever the command line says.
_locally = analysis_test_transition(settings = {
    "//toolchains:remote": False,
    "//toolchains:simulate": False,
})

def _analysis_test_impl(ctx):
    facts = ctx.attr.target[0][_SeenInfo].facts
    wrong = [
        "{} {}".format("missing:" if expected else "unexpected:", prefix)
        for expected, prefixes in [(True, ctx.attr.has), (False, ctx.attr.lacks)]
        for prefix in prefixes
        if any([fact.startswith(prefix) for fact in facts]) != expected
    ]
    return [AnalysisTestResultInfo(success = not wrong, message = "\n".join(wrong + ["in:"] + facts))]

analysis_test = rule(
    implementation = _analysis_test_impl,
    analysis_test = True,
    attrs = {
        "has": attr.string_list(doc = "Some fact must start with each of these."),
        "lacks": attr.string_list(doc = "No fact may start with any of these."),
        "target": attr.label(aspects = [_inspect], cfg = _locally, mandatory = True),
    },
)
