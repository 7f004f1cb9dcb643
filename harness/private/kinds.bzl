"""Says what a target needs on its kind of hardware, and why it cannot run on this machine."""

load("@rankwise_devices//:devices.bzl", "DEVICES")
load("@rankwise_hardware//:kinds.bzl", "BUILDS", "KINDS")

visibility("private")

def plugin_labels(name):
    """Returns the libraries and the entry point through which Python learns of a kind."""
    entry_point = ["@rankwise_hardware//:{}_entry_point".format(name)] if KINDS[name]["entry_point"] else []
    return [Label(label) for label in KINDS[name]["deps"] + entry_point]

def reserved_cpus(name, world_size):
    """Returns how many CPUs a target reserves on this machine."""

    # Bazel knows nothing of devices, and waiting for a lease counts towards a test's timeout.
    # Reserving the same share of the CPUs as of the devices makes Bazel do the waiting.
    if name not in DEVICES or DEVICES[name]["count"] < world_size:
        return world_size
    return max(world_size, DEVICES[name]["cpus"] * world_size // DEVICES[name]["count"])

def shortage(name, need, is_locked):
    """Returns why this machine cannot run a target, if that is known without fetching a runtime.

    Args:
        name: The kind of hardware.
        need: How many devices the target needs.
        is_locked: Whether its torch is the one that rankwise locks for the hardware.

    Returns:
        The message that the target fails with, or "" if nothing is known against it.
    """
    if name not in DEVICES:
        return ""
    if DEVICES[name]["count"] >= need:
        return DEVICES[name]["unfit"] if is_locked else ""
    devices = "1 device" if need == 1 else "{} devices".format(need)
    return DEVICES[name]["shortage"].replace("{need}", devices)

def why_not_simulated(name, torch_build):
    """Returns why a target cannot take part in a simulated run.

    Args:
        name: The kind of hardware.
        torch_build: The name of the target's build of torch.

    Returns:
        The message that the target fails with, or "" if nothing is known against it.
    """
    if name == "cpu":
        return ""
    if not KINDS[name]["can_simulate"]:
        cause, cure, tag = "rankwise has no simulator for this hardware", "Run it without --config=sim", name
    elif not [build for build in BUILDS if (build["hardware"], build["name"]) == ("cpu", torch_build)]:
        cause = "simulated devices need a cpu build of torch named " + torch_build
        cure, tag = "Declare one with torch_build()", "torch-" + torch_build
    else:
        return ""
    return "{}: {}. {}, or leave the target out by adding -{} to --test_tag_filters.".format(name, cause, cure, tag)
