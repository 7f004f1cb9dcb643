"""The runtime toolchain: an interpreter with torch and MPI, in one archive."""

_TOOLCHAIN_TYPE = Label("//toolchains:runtime_type")

RuntimeInfo = provider(
    doc = "A packed runtime.",
    fields = {
        "archive": "File: the .tar.zst.",
        "digest": "string: the archive's SHA-256, which names its unpacked copy.",
        "override": "string: the variable that chose this runtime, as NAME=VALUE, or else empty.",
        "zstd": "File: the program that decompresses it.",
    },
)

def _runtime_impl(ctx):
    return [platform_common.ToolchainInfo(
        files = depset([ctx.file.archive, ctx.file.zstd, ctx.file.zstd_library]),
        runtime = RuntimeInfo(
            archive = ctx.file.archive,
            digest = ctx.attr.digest,
            override = ctx.attr.override,
            zstd = ctx.file.zstd,
        ),
    )]

runtime = rule(
    implementation = _runtime_impl,
    attrs = {
        "archive": attr.label(allow_single_file = [".tar.zst"], mandatory = True),
        "digest": attr.string(mandatory = True),
        "override": attr.string(),
        "zstd": attr.label(allow_single_file = True, mandatory = True),
        "zstd_library": attr.label(allow_single_file = True, mandatory = True),
    },
)

def _current_runtime_impl(ctx):
    toolchain = ctx.toolchains[_TOOLCHAIN_TYPE]
    return [toolchain.runtime, DefaultInfo(runfiles = ctx.runfiles(transitive_files = toolchain.files))]

current_runtime = rule(
    doc = "The resolved toolchain as a target, which a select() can drop so that it is not fetched.",
    implementation = _current_runtime_impl,
    toolchains = [_TOOLCHAIN_TYPE],
)

def _setting_impl(_ctx):
    return []

bool_flag = rule(implementation = _setting_impl, build_setting = config.bool(flag = True))

string_setting = rule(implementation = _setting_impl, build_setting = config.string())
