"""The execution properties that send an action to its pool. See docs/pools.md."""

load("@rankwise_hardware//:kinds.bzl", "KINDS")

# The pool that runs each hardware's tests. Actions that are not tests run on the cpu pool.
POOLS = {name: kind["pool"] for name, kind in KINDS.items()}

# What the Remote Execution service calls each property. None leaves a property out.
PROPERTY_NAMES = {
    # How many CPUs a cpu test reserves.
    "cpus": "cpus",
    # How many accelerators a test needs.
    "devices": "devices",
    # The model or the least capability of those accelerators, if a suite names one.
    "model": "model",
    "pool": "pool",
}

# Properties that the service needs on every action, such as a container image.
FIXED_PROPERTIES = {}

def build_properties():
    """Returns the properties of every action that is not a suite's test."""
    return FIXED_PROPERTIES | _named("", {"pool": POOLS["cpu"]})

def test_properties(hardware, world_size, pool = "", model = ""):
    """Returns a target's `exec_properties`. The prefix `test.` keeps them off its other actions."""
    amount = "cpus" if hardware == "cpu" else "devices"
    return _named("test.", {"model": model, "pool": pool or POOLS[hardware], amount: str(world_size)})

def without_routing(properties):
    """Returns a suite's own properties, less those that choose a pool or ask for devices."""
    routing = [PROPERTY_NAMES.get(key) for key in ("pool", "devices", "model")]
    return {name: value for name, value in properties.items() if name.removeprefix("test.") not in routing}

def _named(prefix, values):
    return {prefix + PROPERTY_NAMES[key]: value for key, value in values.items() if value and PROPERTY_NAMES.get(key)}
