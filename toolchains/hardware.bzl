"""The kinds of hardware. Constraints, platforms, toolchains and tags all derive from this list."""

HARDWARE = ["cpu", "cuda", "xpu"]

# The environment variables that decide which of a machine's devices a process sees.
DEVICE_VARIABLES = [
    "CUDA_VISIBLE_DEVICES",
    "RANKWISE_TEST_INVENTORY",
    "ZE_AFFINITY_MASK",
    "ZE_FLAT_DEVICE_HIERARCHY",
]

def _to_hardware_impl(_settings, attr):
    platform = Label("//toolchains:{}_platform".format(attr.hardware))
    return {"//command_line_option:platforms": str(platform)}

# Builds a dependency for the rule's own `hardware`, whatever the command line selects.
to_hardware = transition(
    implementation = _to_hardware_impl,
    inputs = [],
    outputs = ["//command_line_option:platforms"],
)
