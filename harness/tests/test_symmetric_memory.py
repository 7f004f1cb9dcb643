"""CPU symmetric memory outside Bazel: its first use, and the verdicts on cases/symmetric.py."""

import contextlib
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.tests import driver
from rankwise._provision import install

CASES = "symmetric.py"
# The time limit is shorter than the compiler's run, which must not count towards it.
FIRST_USE = """
    import torch.distributed as dist
    import torch.distributed._symmetric_memory as symm_mem
    import torch.fx.experimental.symbolic_shapes  # or the first empty() does, slowly
    from rankwise import MultiProcContinuousTest, time_limit

    class TestIt(MultiProcContinuousTest):
        @time_limit(6)
        def test_it(self):
            if self.rank == 0:
                dist.barrier()
            tensor = symm_mem.empty(1).fill_(self.rank)
            if self.rank != 0:
                dist.barrier()
            handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
            assert [handle.get_buffer(r, (1,), tensor.dtype) for r in range(4)] == [0, 1, 2, 3]
"""


def real_compiler():
    return shutil.which("g++") or install.environment("compiler") / "bin/x86_64-conda-linux-gnu-g++"


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """Two runs of four ranks that start at once on an empty cache, whose path needs quoting."""
    folder = tmp_path_factory.mktemp("first use")
    counting = ["sh", "-c", 'echo >> "$0"; exec "$@"', folder / "compilations", real_compiler()]
    env = {"RANKWISE_CACHE": str(folder / "cache"), "CXX": shlex.join(map(str, counting))}

    def run(place):
        return driver.run_pytest(place, driver.write(place, FIRST_USE), env=env)

    with ThreadPoolExecutor() as pool:
        return folder, list(pool.map(run, [tmp_path_factory.mktemp("run") for _ in range(2)]))


@pytest.fixture(scope="module")
def with_cache(first_use):
    return {"RANKWISE_CACHE": str(first_use[0] / "cache"), "CXX": "absent"}


@pytest.fixture(scope="module")
def cases(with_cache, tmp_path_factory):
    return driver.run_cases(tmp_path_factory.mktemp("cases"), CASES, env=with_cache)


def test_ranks_that_start_at_once_compile_once(first_use):
    folder, runs = first_use
    for run in runs:
        assert (run.code, run.cases["TestIt.test_it"].outcome) == (0, "passed"), run.output
    assert (folder / "compilations").read_text() == "\n"


@pytest.mark.parametrize(
    ("test", "statement"),
    [pytest.param(*case, id=case[0]) for case in driver.stated_verdicts(CASES).items()],
)
def test_verdict(cases, test, statement):
    driver.assert_verdict(cases, test, statement)


def test_every_case_states_its_verdict(cases):
    assert cases.cases.keys() == driver.stated_verdicts(CASES).keys()


def test_what_a_killed_rank_leaves_and_what_a_template_hands_down(with_cache, tmp_path):
    source = """
        import os, signal
        import torch.distributed as dist
        import torch.distributed._symmetric_memory as symm_mem
        from rankwise import MultiProcContinuousTest

        AT_IMPORT = symm_mem.empty(1) if symm_mem.get_backend("cpu") else None

        class TestIt(MultiProcContinuousTest):
            def test_inherited(self):
                symm_mem.rendezvous(AT_IMPORT, dist.group.WORLD)

            def test_killed(self):
                tensor = symm_mem.empty(1 << 20).fill_(1)
                symm_mem.rendezvous(tensor, dist.group.WORLD).barrier()
                maps = open("/proc/self/maps").read().splitlines()
                mapped = next(line for line in maps if line.startswith(f"{tensor.data_ptr():x}-"))
                with open("mapped", "a") as file:
                    print(mapped, file=file)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    """
    run = driver.run_pytest(tmp_path, driver.write(tmp_path, source), env=with_cache)
    assert "before the ranks were forked" in run.cases["TestIt.test_inherited"].message
    assert "SIGKILL" in run.cases["TestIt.test_killed"].message
    # The kernel frees a file that has no name once no process holds it.
    mapped = (tmp_path / "mapped").read_text().splitlines()
    assert len(mapped) == 4
    assert all(line.endswith("/memfd:rankwise-symmetric (deleted)") for line in mapped)
    inodes = {f" {line.split()[4]} " for line in mapped}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
            ours = [line for line in maps if "rankwise-symmetric" in line]
            assert not [line for line in ours if any(inode in line for inode in inodes)]
