"""`rankwise run`, and `rankwise.spawn` in a program."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.tests import driver
from rankwise._cli import _agents
from rankwise._settings import UsageError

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


@pytest.mark.soak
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


@pytest.mark.soak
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
        (["--seeds=same", "train.py"], "unrecognized arguments: --seeds=same"),
        ([], "name a script"),
        (["--nnodes=2", "--node-rank=2", "train.py"], "it must be 0 to 1"),
    ],
)
def test_bad_input_is_named(project, arguments, complaint):
    done = rankwise(project, "run", *arguments)
    assert done.returncode == 2
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("variables", "nodes", "refused"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=2", 2, True),
        ("SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 ENVIRONMENT=BATCH", 2, True),
        ("OMPI_COMM_WORLD_SIZE=2", 2, True),
        ("PMI_SIZE=2", 2, True),
        ("PET_NNODES=1:4", 1, True),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", 1, False),  # a sweep of separate jobs
        ("SLURM_NTASKS=2", 2, False),  # the shell of salloc
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=4294967290", 2, False),  # and on a node
        ("SLURM_PROCID=0 SLURM_NTASKS=2 ENVIRONMENT=BATCH", 2, False),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=1", 2, False),
    ],
)
def test_only_run_can_be_one_of_several_agents(monkeypatch, variables, nodes, refused):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        if refused:
            with pytest.raises(UsageError, match="Start it once"):
                _agents.require_alone(nodes, None)
        else:
            _agents.require_alone(nodes, None)


@pytest.mark.parametrize(
    ("options", "source", "says"),
    [
        ("--device=cuda --simulate", "torch.cuda._compile_kernel('', 'idle')", "it at a.py:3"),
        ("--faults=kill(rank=1,at='step') --nproc-per-node=2", "faults.step()", "on rank 1"),
        ("--hunt=1", "import pytest; pytest.xfail('later')", "later"),
    ],
)
def test_only_a_script_that_ran_to_its_end_exits_with_0(tmp_path, options, source, says):
    script = driver.write(tmp_path, f"import torch\nfrom rankwise import faults\n{source}", "a.py")
    words = ["run", "--record=run.jsonl", *options.split(), script]
    done = rankwise(tmp_path, *words, PYTEST_ADDOPTS="--collect-only")
    assert done.returncode == 1, done.stdout + done.stderr
    assert says in done.stdout


def test_what_a_script_leaves_on_its_nodes_is_kept(tmp_path):
    source = """
        import os, pathlib, tempfile
        pathlib.Path(tempfile.gettempdir(), "model.pt").write_text(os.environ["GROUP_RANK"])
    """
    (temporary := tmp_path / "tmp").mkdir()
    script = driver.write(tmp_path, source)
    done = rankwise(tmp_path, "run", "--nnodes=2", script, TMPDIR=str(temporary))
    assert done.returncode == 0, done.stderr
    kept = Path(re.search("is kept in (.*):", done.stderr)[1])
    files = sorted(path for path in kept.rglob("*") if path.is_file())
    assert [(path.name, path.read_text()) for path in files] == [("model.pt", n) for n in "01"]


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


def test_the_command_leaves_importing_torch_to_the_ranks():
    program = "import sys, rankwise._cli.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
