"""Builds a rule's dependencies for its own `hardware` and torch, on the user's own platform."""

load("@rankwise_hardware//:kinds.bzl", "KINDS")
load("@rankwise_python//:facts.bzl", "PYTHONS", "VERSION_FLAGS")
load(":hardware.bzl", "DEFAULT_BUILD")

_HARDWARE_FLAGS = ["//toolchains:" + name for name in KINDS]
_BUILD_FLAG = "//toolchains:torch_build"
_CUDA_FLAG = "//toolchains:cuda"
_DRY_FLAG = "//toolchains:dry_run"
_PLATFORMS_FLAG = "//command_line_option:extra_execution_platforms"

def build_of(attr):
    """Returns the hardware and the name of the runtime that a target with these attributes gets."""

    # Simulated devices are on the cpu runtime. A dry run measures the CUDA build's own allocator.
    on_cpu = getattr(attr, "simulated", False) and not getattr(attr, "dry_run", False)
    return "cpu" if on_cpu else attr.hardware, getattr(attr, "torch_build", DEFAULT_BUILD)

def _choosing(hardware, prefix = ":"):
    return {"//toolchains:" + name: Label(prefix + ("yes" if name == hardware else "no")) for name in KINDS}

def _to_hardware_impl(_settings, attr):
    hardware, build = build_of(attr)
    return _choosing(hardware) | {_BUILD_FLAG: build}

# This must not set --platforms. A dependency that needs a constraint of the user's platform would be
# incompatible with ours, and Bazel would skip the suite and exit 0.
to_hardware = transition(implementation = _to_hardware_impl, inputs = [], outputs = _HARDWARE_FLAGS + [_BUILD_FLAG])

def _to_runtime_impl(settings, attr):
    version = PYTHONS.get(build_of(attr)) or getattr(attr, "python_version", "")
    return _to_hardware_impl(settings, attr) | {flag: version or settings[flag] for flag in VERSION_FLAGS}

# For what the tests import. A pip hub chooses its wheels by rules_python's flag, so the flag must
# name the version of the interpreter that will load them.
to_runtime = transition(
    implementation = _to_runtime_impl,
    inputs = VERSION_FLAGS,
    outputs = _HARDWARE_FLAGS + [_BUILD_FLAG] + VERSION_FLAGS,
)

def _to_compiler_impl(settings, _attr):
    is_dry = settings[_DRY_FLAG] and settings[_CUDA_FLAG].name in ("yes", "always_yes")
    return _choosing("cuda" if is_dry else "cpu", ":always_") | {_PLATFORMS_FLAG: [str(Label(":compiler_platform"))]}

# Makes one compilation serve every config. Bazel repeats an action whose execution platform has
# changed, as it does under --config=remote. It also names an output's folder after the flags that
# differ from the command line's, so each flag gets a value that no command line has.
to_compiler = transition(
    implementation = _to_compiler_impl,
    inputs = [_CUDA_FLAG, _DRY_FLAG],
    outputs = _HARDWARE_FLAGS + [_PLATFORMS_FLAG],
)
