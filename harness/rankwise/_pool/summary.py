"""A pool's status as text."""

from collections.abc import Sequence

from rankwise._diagnosis.words import table

from .control import Status
from .offers import WorkerOffer, counted


def render(status: Status) -> str:
    workers = [WorkerOffer(**worker) for worker in status["workers"]]
    queue, waits = status["queue"], status["waits"]
    pools: list[tuple[str, ...]] = [
        ("POOL", "WORKERS", "RUNNING", "QUEUED", "MEDIAN WAIT", "LONGEST WAIT", "BUSY")
    ]
    for pool in sorted({worker.pool for worker in workers} | set(queue)):
        members = [worker for worker in workers if worker.pool == pool]
        counts = len(members), sum(worker.running for worker in members), queue.get(pool, 0)
        waited = [_duration(waits.get(pool, {}).get(each)) for each in ("median", "longest")]
        pools.append((pool, *map(str, counts), *waited, _busy(members)))
    rows = [("WORKER", "POOL", "HAS", "IN USE", "STATE", "BUSY")]
    for worker in sorted(workers, key=lambda worker: (worker.pool, worker.name)):
        doing = f"running {counted(worker.running, 'action')}" if worker.running else "idle"
        state = f"draining, {doing}" if worker.state == "draining" else doing
        has, used = worker.describe(), str(worker.used)
        rows.append((worker.name, worker.pool, has, used, state, _busy([worker])))
    limit = status["config"]["cache_size"] / 2**30
    heading = f"Serving at {status['endpoint']}, with a cache of at most {limit:.4g} GiB."
    parts = [heading, *([table(pools)] if pools[1:] else [])]
    parts.append(table(rows) if workers else "No worker has joined; start `rankwise worker`.")
    return "\n\n".join(parts)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _busy(workers: Sequence[WorkerOffer]) -> str:
    if not workers:
        return "-"
    used = sum(worker.busy * worker.total for worker in workers)
    return f"{used / sum(worker.total for worker in workers):.0f}%"
