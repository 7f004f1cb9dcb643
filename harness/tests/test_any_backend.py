"""Any backend, operator and numbering of ranks is compared, or the run says that it was not."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._C import _distributed_c10d as c10d

from harness.tests import driver
from rankwise._formats import archive, run_record
from rankwise._rank.tracing import calls, operators
from rankwise._reports import junit, record_conversion, results

VERDICTS = driver.stated_verdicts("backends.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("backends")


@pytest.fixture(scope="module")
def run(folder):
    return driver.run_cases(
        folder,
        "backends.py",
        "-v",
        "--rankwise-record=run.jsonl",
        f"--rankwise-bundles={folder}/bundles",
    )


@pytest.mark.parametrize("test", VERDICTS)
def test_verdict(run, test):
    outcome, _, pattern = VERDICTS[test].partition(": ")
    driver.assert_verdict(run, test, "passed" if outcome == "unchecked" else VERDICTS[test])
    for name in driver.instances(run, test):
        said = run.cases[name].properties.get("rankwise_unchecked", "")
        assert re.search(pattern if outcome == "unchecked" else "^$", said), said


def test_what_was_not_checked_is_no_plain_pass_anywhere(run, folder):
    name, words = "test_group_whose_members_are_unknown", "whose members rankwise cannot tell"
    assert re.search(rf"{name}\S* PASSED \(NOT CHECKED\)", run.output)
    assert re.search(rf"^NOT CHECKED backends.py::{name}.*{words}", run.output, re.M)
    record = folder / "run.jsonl"
    for runs in (
        record_conversion.runs_of(run_record.read(record), record),
        junit.runs_of_pytest(folder / "report.xml"),
    ):
        (entry,) = (each for suite in runs for each in suite.entries if name in each.test)
        assert (entry.status, words in entry.note) == (results.UNCHECKED, True)


def test_a_timeline_has_the_harnesss_numbers(run):
    bundle = run.cases["test_disjoint_worlds[ranks4]"].properties["rankwise_bundle"]
    last = archive.read(Path(bundle)).failure.lanes[3].operations[-1]
    assert (last.name, last.members) == ("all_reduce", (1, 3))


def test_every_operator_of_this_torch_is_traced():
    names = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("c10d::")}
    assert names - {f"c10d::{name}" for name in operators.OPERATORS} <= {"c10d::check_for_nan"}
    assert {f"c10d::{n}" for n in calls.communicating_operators()} >= names - {
        "c10d::check_for_nan"
    }


@pytest.mark.parametrize("owner", [c10d.ProcessGroup, c10d.Backend])
def test_every_method_that_returns_work_is_traced(owner):
    docs = {name: getattr(owner, name).__doc__ or "" for name in vars(owner)}
    returning = {name for name, doc in docs.items() if re.search(r"-> \S*Work\b", doc)}
    assert "allreduce" in returning
    assert returning - operators.METHODS.keys() <= {"_end_coalescing", "reconfigure"}


def test_an_operator_of_a_later_torch_is_said_by_rankwise_run(tmp_path):
    """The site's own start-up defines it, as torch would have before rankwise looks."""
    define = """
        import torch
        library = torch.library.Library("c10d", "FRAGMENT")
        library.define("shuffle_(Tensor t, __torch__.torch.classes.c10d.ProcessGroup group) -> ()")
        library.impl("shuffle_", lambda t, group: t.neg_() is None or None, "CPU")
    """
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.ops.c10d.shuffle_(tensor := torch.ones(1), dist.group.WORLD.boxed())
        assert tensor.item() == -1
        dist.barrier()
    """
    hook = f"import sys\nif 'rankwise._launch' in ' '.join(sys.orig_argv):\n  if 1:{define}"
    (tmp_path / "sitecustomize.py").write_text(hook)
    command = ["-m", "rankwise", "run", "--nproc-per-node=2", driver.write(tmp_path, script)]
    environment = driver.environment(tmp_path)
    environment["PYTHONPATH"] = f"{tmp_path}:{environment.get('PYTHONPATH', '')}"
    done = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"NOT CHECKED .*c10d::shuffle_.*test_it.py:4", done.stderr), done.stderr
