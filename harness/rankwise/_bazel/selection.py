"""Which tests a run takes: `--test_filter`, then the shard."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import pytest


def filtered(items: Sequence[pytest.Item], expression: str) -> list[pytest.Item]:
    """Returns the tests that a `--test_filter` selects, in their order."""
    # A parameter id may hold commas and stars, so a whole node id is never read as a pattern.
    if exact := [item for item in items if item.nodeid == expression]:
        return exact
    pattern = re.compile("|".join(map(_translate, _split(expression))), re.DOTALL)
    return [item for item in items if any(map(pattern.fullmatch, _names(item.nodeid)))]


def shards(
    items: Sequence[pytest.Item], count: int, seconds: Mapping[str, float]
) -> list[list[pytest.Item]]:
    """Deals out the tests, the longest first, each to the shard that has the least to do.

    Every shard works out the same deal, in any collection order. A test with no recorded time
    counts as a typical one.
    """
    known = [seconds[item.nodeid] for item in items if item.nodeid in seconds]
    typical = statistics.median(known) if known else 1
    # In whole milliseconds, so that the order of adding cannot change a sum.
    costs: dict[str, int] = defaultdict(int)
    for item in items:
        costs[_group(item)] += 1 + round(1000 * seconds.get(item.nodeid, typical))
    loads = [0] * count
    shard_of = {}
    for key in sorted(costs, key=lambda key: (-costs[key], key)):
        shard_of[key] = loads.index(min(loads))
        loads[shard_of[key]] += costs[key]
    dealt: list[list[pytest.Item]] = [[] for _ in range(count)]
    for item in items:
        dealt[shard_of[_group(item)]].append(item)
    return dealt


def shard_that_must_run(dealt: list[list[pytest.Item]]) -> int:
    """Returns the shard that must run a test, which proves that the target did not skip them all.

    Shards cannot see each other's results. It is the one with the most tests that carry no skip.
    """
    scores = [(sum(not _is_marked_skip(item) for item in shard), len(shard)) for shard in dealt]
    return scores.index(max(scores))


def _is_marked_skip(item: pytest.Item) -> bool:
    owners = (getattr(item, "cls", None), getattr(item, "function", None))
    return (
        any(getattr(owner, "__unittest_skip__", False) for owner in owners)
        or item.get_closest_marker("skip") is not None
        or any(True in mark.args for mark in item.iter_markers("skipif"))
    )


def _group(item: pytest.Item) -> str:
    """Tests that share one set of ranks have the same group."""
    owner = getattr(item, "cls", None)
    # `poison_pill` marks torch's own continuous class, in an adopted file.
    if getattr(owner, "_rankwise_continuous", False) or hasattr(owner, "poison_pill"):
        return (item.getparent(pytest.Class) or item).nodeid
    marker = item.get_closest_marker("ranks")
    if marker is not None and marker.kwargs.get("continuous"):
        return item.nodeid.partition("::")[0]
    return item.nodeid


def _split(expression: str) -> list[str]:
    """Splits at the commas outside brackets."""
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|[^,])+", expression)]


def _translate(glob: str) -> str:
    """Only `*` and `?` are wildcards: brackets belong to parameter ids."""
    return re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".")


def _names(node_id: str) -> Iterator[str]:
    """Yields what a user may call a test: any run of file, classes and function."""
    path, _, inside = node_id.partition("::")
    plain, bracket, parameters = inside.partition("[")
    file_name = path.rpartition("/")[2]
    module = path.removesuffix(".py").replace("/", ".")
    for file in {path, file_name, file_name.removesuffix(".py"), module}:
        parts = [file, *plain.split("::")]
        for start in range(len(parts)):
            for stop in range(start + 1, len(parts) + 1):
                run = parts[start:stop]
                for name in (".".join(run), "::".join(run), f"{'.'.join(run[:-1])}#{run[-1]}"):
                    yield name
                    if bracket and stop == len(parts):
                        yield name + bracket + parameters
