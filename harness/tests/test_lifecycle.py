"""Nothing is left behind, nothing collides, and nothing grows."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from harness.tests import driver

# Neither the runner nor this file imports torch, which keeps each of these runs short.
MESSY = """
    import os, pathlib, signal, subprocess, sys, time
    import rankwise

    DETACHED = "trap '' TERM; setsid sleep 600 & sleep 600"

    def make_a_mess(case):
        import torch.multiprocessing
        torch.multiprocessing.set_sharing_strategy("file_system")
        case.shared = torch.ones(4).share_memory_()
        (case.shared_dir / "file").touch()
        subprocess.Popen(["sh", "-c", DETACHED], start_new_session=True)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pathlib.Path(f"ready{case.rank}").write_text(str(os.getpid()))

    class Test(rankwise.MultiProcessTestCase):
        world_size = 2

        def test_1_passes(self):
            make_a_mess(self)

        def test_2_fails(self):
            make_a_mess(self)
            assert self.rank
            time.sleep(600)

        @rankwise.time_limit(1)
        def test_3_times_out(self):
            make_a_mess(self)
            time.sleep(600)

        def test_hangs(self):
            make_a_mess(self)
            time.sleep(600)

    def test_later_tests_find_nothing():
        import psutil
        family = psutil.Process().children(recursive=True)
        assert not [p for p in family if p.name() in ("sh", "sleep", "torch_shm_manager")]
"""


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


class Traces:
    """Finds what a run leaves: processes by a mark in their environment, files by their place."""

    def __init__(self, folder, scratch):
        self.folder = folder
        self.scratch = Path(scratch)
        self.variables = {"TRACED_RUN": uuid.uuid4().hex, "TMPDIR": scratch}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TRACED_RUN") == self.variables["TRACED_RUN"]:
                    found.append(process)
        return found

    def shared_memory(self):
        pids = [path.read_text() for path in self.folder.glob("ready*")]
        return [path for pid in pids for path in Path("/dev/shm").glob(f"*_{pid}_*")]

    def assert_none(self):
        wait_for(lambda: not self.processes(), 30)
        assert not list(self.scratch.glob("rankwise*"))
        assert not self.shared_memory()


@pytest.fixture
def traces(tmp_path):
    # Not under tmp_path: torch_shm_manager puts a socket in TMPDIR, and its path must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        found = Traces(tmp_path, scratch)
        yield found
        for process in found.processes():
            process.kill()


def test_nothing_outlives_a_pass_a_failure_or_a_timeout(tmp_path, traces):
    name = driver.write(tmp_path, MESSY)
    run = driver.run_pytest(tmp_path, name, "-k", "not hangs", env=traces.variables)
    outcomes = [case.outcome for case in run.cases.values()]
    assert outcomes == ["passed", "failed", "failed", "passed"], run.output
    assert not traces.processes()
    traces.assert_none()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_signalled_runner(tmp_path, traces, number):
    command = driver.pytest_command(driver.write(tmp_path, MESSY), "-k", "hangs or later")
    environment = driver.environment(tmp_path, **traces.variables)
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as runner:

        def ready():
            assert runner.poll() is None, "the runner ended before it was signalled"
            return len([p for p in tmp_path.glob("ready*") if p.read_text()]) == 2

        wait_for(ready)
        assert traces.shared_memory()
        assert len(traces.processes()) > 8
        os.killpg(runner.pid, number)
        assert runner.wait(120) != 0
    traces.assert_none()
    if number == signal.SIGTERM:
        cases = driver.read_report(tmp_path)
        assert list(cases) == ["Test.test_hangs"]
        assert "stopped by SIGTERM" in cases["Test.test_hangs"].message
        assert "test_hangs (" in cases["Test.test_hangs"].text


def test_a_full_disk_is_named(tmp_path, traces):
    source = """
        import contextlib, mmap, os, tempfile
        import pytest, rankwise

        FILLER = os.path.join(tempfile.gettempdir(), "filler")

        def fill(rank=0):
            with contextlib.suppress(OSError), open(FILLER, "ab", 0) as file:
                while True:
                    file.write(bytes(4096))

        def communicate(rank):
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            fill()
            for _ in range(300):
                dist.all_reduce(torch.ones(1))
            os.remove(FILLER)

        def touch_a_page(rank):
            with tempfile.TemporaryFile() as file:
                file.truncate(4096)
                fill()
                mmap.mmap(file.fileno(), 0)[0] = 1

        def test_fills_during_the_test():
            rankwise.spawn(communicate)

        def test_a_mapping_of_the_tests_own():
            rankwise.spawn(touch_a_page)

        def test_full_from_the_start():
            fill()
            os.truncate(FILLER, os.path.getsize(FILLER) - 16 * 4096)
            rankwise.spawn(touch_a_page, nprocs=3)
    """
    mount = 'mount -t tmpfs -o size=16m none "$TMPDIR" && exec "$@"'
    options = {"env": traces.variables, "prefix": ["unshare", "-rm", "sh", "-c", mount, "sh"]}
    run = driver.run_pytest(tmp_path, driver.write(tmp_path, source), "--capture=sys", **options)
    driver.assert_verdict(run, "test_fills_during_the_test", "passed")
    driver.assert_verdict(run, "test_a_mapping_of_the_tests_own", "failed: ^rank 0 ran out of disk")
    driver.assert_verdict(run, "test_full_from_the_start", "failed: No space left.*set TMPDIR")


@pytest.mark.slow
def test_eight_runs_at_once(tmp_path):
    source = """
        import os, pathlib, time
        import rankwise

        class Test(rankwise.MultiProcessTestCase):
            world_size = 2

            def test_it(self):
                import torch, torch.distributed as dist
                pathlib.Path(f"ready{os.environ['RUN']}").touch()
                while len(list(pathlib.Path().glob("ready*"))) < 8:
                    time.sleep(0.01)
                dist.init_process_group("gloo")  # env://, on the port that was handed out
                total = torch.tensor([int(os.environ["RUN"])])
                dist.all_reduce(total)
                assert total == 2 * int(os.environ["RUN"])
    """
    command = [sys.executable, "-m", "unittest", driver.write(tmp_path, source)]
    runs = [
        subprocess.Popen(command, cwd=tmp_path, env=driver.environment(tmp_path, RUN=str(n)))
        for n in range(8)
    ]
    assert [run.wait(400) for run in runs] == [0] * 8


@pytest.mark.parametrize("times", [100, pytest.param(1000, marks=pytest.mark.soak)])
def test_the_supervisor_does_not_grow(tmp_path, traces, times):
    source = """
        import gc, os, unittest
        import psutil
        import rankwise

        class Isolated(rankwise.MultiProcessTestCase):
            world_size = 1

            def test_nothing(self):
                print("a line")

            def test_a_gigabyte(self):
                for _ in range(1024):
                    os.write(1, b"x" * 2**20)

        class Continuous(rankwise.MultiProcContinuousTest):
            world_size = 2

            def test_nothing(self):
                print("a line")

        def run(cls, name, times):
            result = unittest.TestResult()
            unittest.TestSuite(cls(name) for _ in range(times)).run(result)
            assert result.wasSuccessful() and result.testsRun == times

        def footprint():
            gc.collect()
            runner = psutil.Process()
            # The keeper and the two templates. Ranks forked ahead come and go.
            family = [runner]
            for _ in range(3):
                family += family[-1].children()
            with open("/proc/self/status") as status:
                peak = next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024
            files = sum(len(names) for _, _, names in os.walk(os.environ["TMPDIR"]))
            memory = sum(process.memory_info().rss for process in family[1:])
            return sum(process.num_fds() for process in family), files, peak, memory

        if __name__ == "__main__":
            run(Isolated, "test_nothing", 20), run(Continuous, "test_nothing", 20)
            before = footprint()
            times = int(os.environ["TIMES"])
            run(Isolated, "test_nothing", times), run(Continuous, "test_nothing", times)
            run(Isolated, "test_a_gigabyte", 1)
            growth = [b - a for a, b in zip(before, footprint())]
            limits = [4, 4, 8 * 2**20, 8 * 2**20]
            assert all(grown <= limit for grown, limit in zip(growth, limits)), growth
    """
    done = subprocess.run(
        [sys.executable, driver.write(tmp_path, source)],
        cwd=tmp_path,
        env=driver.environment(tmp_path, **traces.variables, TIMES=str(times)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "bytes cut" in done.stdout
    assert len(done.stdout) < 200_000
