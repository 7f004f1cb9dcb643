"""What `--config=sim` does to a target. The suites show that the simulated devices work."""

import re
from functools import partial

import pytest

SOURCE = """
    import os
    def test_settings():
        assert (os.environ["RANKWISE_DEVICE"], os.environ["RANKWISE_SIMULATE"]) == ("xpu", "1")
        assert os.environ["RANKWISE_RERUN"].endswith("probe_xpu --config=xpu --config=sim")
        assert "rankwise_runtime_cpu" in os.__file__
        assert not {"RANKWISE_LEASED", "ZE_AFFINITY_MASK"} & set(os.environ)
"""
BUILD = """
    load("//harness:defs.bzl", "distributed_suite")
    distributed_suite(name = "probe", srcs = ["probe.py"], hardware = ["xpu"],
                      exec_properties = {"test.pool": "big", "test.OSFamily": "linux"})
    distributed_suite(name = "kernels", srcs = ["probe.py"], hardware = ["xpu"],
                      can_simulate = False)
"""
# Its compilation would take longer than all of this file.
NO_SIMULATOR = {
    "harness/BUILD.bazel": """
package(default_visibility = ["//visibility:public"])
filegroup(name = "rankwise", srcs = glob(["rankwise/**/*.py"]))
filegroup(name = "simulator")
""",
    "harness/rankwise/_simulator/__init__.py": """
def install(*_, **__): pass
share_cards_with_children = install
""",
}


def test_a_simulated_pass_is_no_real_one(workspace, request):
    for name, text in NO_SIMULATOR.items():
        path = workspace.root / name
        request.addfinalizer(partial(path.write_text, path.read_text()))
        path.write_text(text)
    targets = workspace.package("simulated", SOURCE, files={"BUILD.bazel": BUILD})
    command = ["test", targets, "--test_env=RANKWISE_SIMULATE=0"]
    log = workspace.bazel(*command, "--config=xpu", "--config=sim", ZE_AFFINITY_MASK="7")
    assert re.search(r"probe_xpu +PASSED", log) and re.search(r"kernels_xpu +SKIPPED", log)
    assert "(cached) PASSED" in workspace.bazel(*command, "--config=sim", "--config=xpu")
    needs = workspace.bazel("cquery", "deps(//simulated:probe_xpu)", "--config=xpu", "--config=sim")
    assert "rankwise_runtime_cpu" in needs and "rankwise_runtime_xpu" not in needs

    query = 'mnemonic("TestRunner", //simulated:probe_xpu)'
    (action,) = workspace.actions(query, "--config=xpu", "--config=sim").values()
    properties = {each["key"]: each.get("value") for each in action["executionInfo"]}
    assert properties.items() >= {"pool": "cpu", "cpus": "4", "OSFamily": "linux"}.items()
    assert "devices" not in properties

    faked = ["test", targets, "--config=xpu", "--test_env=RANKWISE_SIMULATE=1"]
    assert "xpu: needs 4 devices, found 0" in workspace.bazel(*faked, code=3)


DRY = """
    import os, pytest, torch
    @pytest.mark.ranks(2)
    def test_fits(world):
        assert os.environ["RANKWISE_RERUN"].endswith("_cuda --config=dry")
        held = torch.ones(60 << 28, device=world.device)
        torch.distributed.all_reduce(held)
"""


@pytest.mark.soak  # it packs the cuda runtime
def test_a_dry_run_needs_no_gpu(workspace):
    targets = workspace.package("dry", DRY, 'hardware = ["cpu", "cuda"]')
    command = "test", targets, "--config=dry", "--test_output=all"
    log = workspace.bazel(*command, "--test_env=RANKWISE_SIMULATED_CARD=h100")
    assert "DRY RUN" in log and "PASSED (NOT CHECKED)" in log and "probe_cpu" not in log
    assert "GiB short" in workspace.bazel(*command, code=3)
