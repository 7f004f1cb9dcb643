"""Builds a rule's dependencies for its own `hardware` and torch, on the user's own platform."""

load("@rankwise_hardware//:kinds.bzl", "KINDS")
load(":hardware.bzl", "DEFAULT_BUILD")

def _to_hardware_impl(_settings, attr):
    # Simulated devices are on the cpu runtime, so their dependencies are built for it.
    chosen = "cpu" if getattr(attr, "simulated", False) else attr.hardware
    settings = {"//toolchains:" + name: Label(":yes" if name == chosen else ":no") for name in KINDS}
    return settings | {"//toolchains:torch_build": getattr(attr, "torch_build", DEFAULT_BUILD)}

# This must not set --platforms. A dependency that needs a constraint of the user's platform would be
# incompatible with ours, and Bazel would skip the suite and exit 0.
to_hardware = transition(
    implementation = _to_hardware_impl,
    inputs = [],
    outputs = ["//toolchains:" + name for name in KINDS] + ["//toolchains:torch_build"],
)
