"""`rankwise run`, and `rankwise.spawn` in a program."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.tests import driver

TRAIN = """
    import argparse, os, sys
    import torch
    import torch.distributed as dist
    import helper

    parser = argparse.ArgumentParser()
    parser.add_argument("--bug", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    device = torch.device(options.device, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(helper.BACKENDS[options.device])
    if options.device == "cuda":
        torch.cuda.set_device(device)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
    print("step", dist.get_rank(), __name__)
    print("note", file=sys.stderr)
    if options.bug and dist.get_rank() == 0:
        dist.recv(torch.ones(1, device=device), 1)
    model(torch.ones(2, device=device)).sum().backward()
    dist.barrier()
    sys.exit(0)
"""


def rankwise(folder, *arguments, **env):
    command = [sys.executable, "-m", "rankwise", *map(str, arguments)]
    environment = driver.environment(folder, **env)
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    driver.write(tmp_path, TRAIN, "train.py")
    driver.write(tmp_path, "BACKENDS = {'cpu': 'gloo', 'cuda': 'nccl'}", "helper.py")
    return tmp_path


def test_output_is_torchruns(project):
    done = rankwise(project, "run", "--standalone", "--nproc_per_node", 2, "-m", "train")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["step 0 __main__", "step 1 __main__"]
    assert done.stderr.splitlines().count("note") == 2


def test_a_deadlock_on_eight_simulated_devices_is_named(project):
    options = ["--device=cuda", "--simulate", "--nproc-per-node=gpu"]
    done = rankwise(project, "run", *options, "train.py", "--device", "cuda", "--bug")
    assert done.returncode == 1
    assert len(done.stdout.splitlines()) == 8
    assert re.search(r"deadlock: .*train.py:\d+.*\nRerun: .* run --device=cuda", done.stderr, re.S)


def test_output_comes_while_the_script_runs(tmp_path):
    source = """
        import os, sys, time
        print("out")
        print("err", file=sys.stderr)
        while not os.path.exists("heard"):
            time.sleep(0.05)
    """
    command = [sys.executable, "-m", "rankwise", "run", driver.write(tmp_path, source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = driver.environment(tmp_path, RANKWISE_TIMEOUT="120")
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as running:
        assert (running.stdout.readline(), running.stderr.readline()) == ("out\n", "err\n")
        (tmp_path / "heard").touch()
        assert running.wait() == 0


def test_a_hunt_leaves_a_bundle_that_reproduces(project, tmp_path_factory):
    source = "import os, sys, helper\nassert os.environ['RANK'] != sys.argv[1]"
    options = ["--nproc-per-node=2", "--hunt=1", "--bundles=kept"]
    done = rankwise(project, "run", *options, driver.write(project, source, "odd.py"), 1)
    assert done.returncode == 1, done.stdout + done.stderr
    (bundle,) = project.glob("kept/*")
    again = rankwise(tmp_path_factory.mktemp("elsewhere"), "repro", bundle)
    assert "The same failure came back" in again.stdout, again.stdout + again.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["-m", "train.py"], "there is no module train.py"),
        (["--nproc-per-node=0", "train.py"], "it must be 1 or more"),
        (["--no-python", "train.py"], "unrecognized arguments: --no-python"),
        ([], "name a script"),
    ],
)
def test_bad_input_is_named(project, arguments, complaint):
    done = rankwise(project, "run", *arguments)
    assert done.returncode == 2
    assert complaint in done.stderr


def test_spawn_in_a_program_with_a_long_temporary_folder(tmp_path):
    source = """
        import multiprocessing, tempfile, os
        import rankwise, torch

        def load(rank, pipe):
            pipe.send(os.path.realpath(tempfile.gettempdir()))
            return list(torch.utils.data.DataLoader([rank], num_workers=1))

        near, far = multiprocessing.Pipe()
        print(rankwise.spawn(load, (far,), 2), near.recv())
    """
    long = tmp_path / ("x" * 120)
    long.mkdir()
    command = [sys.executable, driver.write(tmp_path, source)]
    environment = driver.environment(tmp_path, TMPDIR=str(long), RANKWISE_TIMEOUT="60")
    said = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert said == f"[[tensor([0])], [tensor([1])]] {long}\n"


@pytest.mark.docs
def test_the_recipes_in_the_manual(tmp_path):
    page = (Path(__file__).parents[2] / "docs/existing-tests.md").read_text()
    recipes = re.findall(r"```python\n(.*?)```", page.partition("## Recipes")[2], re.S)
    source = """
        class TestIt(DistributedTest):
            world_size = [1, 2]

            def test_it(self):
                assert dist.get_rank() == 0

        def test_pool():
            assert Pool().starmap(lambda n: n + dist.get_rank(), [(1,), (5,)]) == [1, 6]
    """
    name = driver.write(tmp_path, "".join(recipes) + textwrap.dedent(source))
    run = driver.run_pytest(tmp_path, name, "--rankwise-adopt")
    assert {name: case.outcome for name, case in run.cases.items()} == {
        "TestIt.test_it[ranks1]": "passed",
        "TestIt.test_it[ranks2]": "failed",
        "test_pool": "passed",
    }
    assert "rankwise adopted nothing" in run.output
