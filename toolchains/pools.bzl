"""The pools, and the execution properties that send an action to one. See docs/pools.md."""

# The pool that runs each hardware's tests. Actions that are not tests run on cpu's.
POOLS = {
    "cpu": "cpu",
    "cuda": "cuda",
    "xpu": "xpu",
}

# What the Remote Execution service calls each property. None leaves a property out.
PROPERTY_NAMES = {
    # How many CPUs a cpu test reserves.
    "cpus": "cpus",
    # How many accelerators a test needs.
    "devices": "devices",
    "pool": "pool",
}

def build_properties():
    """Returns the properties of every action that is not a suite's test."""
    return _named("", {"pool": POOLS["cpu"]})

def test_properties(hardware, world_size):
    """Returns a target's `exec_properties`. Their prefix confines them to its test action."""
    amount = "cpus" if hardware == "cpu" else "devices"
    return _named("test.", {"pool": POOLS[hardware], amount: str(world_size)})

def _named(prefix, values):
    return {prefix + PROPERTY_NAMES[key]: value for key, value in values.items() if PROPERTY_NAMES[key]}
