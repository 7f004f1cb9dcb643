"""Refuses a `rankwise run` that is one of several agents of one job.

Each would simulate all the nodes by itself. They would all pass, and write over each other's files.
"""

import os

from rankwise._settings import UsageError

_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers a batch script, and salloc's shell, from here up
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_PLACES = ("SLURM_PROCID", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "PET_NODE_RANK")


def _number(name: str) -> int:
    text = os.environ.get(name, "").rpartition(":")[2]
    return int(text) if text.isdecimal() else 0


def _slurms_count() -> list[str]:
    """The variable that counts the tasks that srun started, in a list. Empty without srun."""
    if _number("SLURM_STEP_ID") >= _SPECIAL_STEPS or "SLURM_PROCID" not in os.environ:
        return []
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return ["SLURM_STEP_NUM_TASKS"]
    # A batch script runs once, though it has the number of tasks of its whole allocation.
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return [] if is_batch else ["SLURM_NTASKS"]


def require_alone(nodes: int, node_rank: int | None) -> None:
    """Raises UsageError if the options or the environment show that there are other agents."""
    counts = ["PET_NNODES"]  # torchrun's --nnodes, as Kubernetes operators give it
    places: tuple[str, ...] = ()
    if nodes > 1:  # jobs of one node are separate under torchrun too
        counts, places = [*_slurms_count(), *_MPI_SIZES, *counts], _PLACES
    names = [*(n for n in counts if _number(n) > 1), *filter(_number, places)]
    if node_rank or (node_rank == 0 and nodes > 1):
        sign, cure = f"--node-rank {node_rank}", "without --node-rank"
    elif names:
        sign, cure = f"{names[0]}={os.environ[names[0]]}", "as with `srun -N1 -n1 rankwise run ...`"
    else:
        return
    raise UsageError(
        f"this is one of several agents of a job ({sign}). rankwise cannot join them: each would "
        f"run a whole job of its own. Start it once, {cure}, and --nnodes will simulate the nodes "
        "on that machine. For a job on real nodes, use torchrun."
    )
