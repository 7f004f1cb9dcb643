"""The `ranks` mark and the `world` fixture."""

import functools
import inspect
import unittest
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from rankwise import _settings
from rankwise._settings import UsageError

if TYPE_CHECKING:
    from rankwise._frontends.world import World

SIZE = "_rankwise_size"
WORLD = pytest.StashKey["World"]()  # set in ranks alone
_USAGE = (
    "ranks(*world_sizes, continuous=False, rpc=False, backend=None, then=None, "
    "init=True, checks=None, seeds=None, nodes=None, then_nodes=None, faults=None, restarts=None)"
)


@dataclass(frozen=True)
class Ranks:
    sizes: tuple[int, ...]
    continuous: bool = False
    rpc: bool = False
    backend: str | None = None
    then: int | None = None
    init: bool = True
    checks: str | None = None
    seeds: str | None = None
    nodes: int | None = None
    then_nodes: int | None = None
    faults: Any = None
    restarts: int | None = None


_SETTINGS = ("checks", "seeds", "nodes", "faults", "restarts")  # any test on ranks may have them


def key(item: pytest.Item) -> list[str]:
    """The same in the parent and in the template, whatever plugins do to node ids."""
    names = [n.name for n in item.listchain() if isinstance(n, pytest.Class | pytest.Function)]
    return [str(item.path), *names]


def _marks(node: Any) -> list[pytest.Mark]:
    """The closest first. pytest lists a base's before its subclass's, and a parameter's last."""
    by_node: dict[object, list[pytest.Mark]] = {}
    for holder, mark in node.iter_markers_with_node("ranks"):
        by_node.setdefault(holder, []).append(mark)
    return [functools.reduce(_overridden, each) for each in by_node.values()]


def _overridden(mark: pytest.Mark, later: pytest.Mark) -> pytest.Mark:
    options = {**mark.kwargs, **later.kwargs}
    return pytest.mark.ranks.with_args(*(later.args or mark.args), **options).mark


def ranks_of(node: Any, fixtures: Any) -> Ranks | None:
    """What a test function asks for, if it is one that runs on ranks."""
    mark = next(iter(_marks(node)), None)
    if mark is None:
        # A project may have a fixture of its own by this name.
        definitions = getattr(getattr(node, "_fixtureinfo", None), "name2fixturedefs", {})
        ours = "world" in fixtures and definitions.get("world")
        if not ours or getattr(ours[-1].func, "__module__", None) != __name__:
            return None
        mark = pytest.mark.ranks.mark
    stacked = getattr(getattr(node, "function", None), "pytestmark", ())
    if len({repr(each) for each in stacked if each.name == "ranks"}) > 1:
        raise UsageError(f"{node.name}: only one of its ranks marks would count: merge them")
    try:
        wanted = Ranks(tuple(dict.fromkeys(mark.args)), **mark.kwargs)
    except TypeError:
        raise UsageError(f"{node.name}: the mark's form is {_USAGE}") from None
    for size in (*wanted.sizes, *([] if wanted.then is None else [wanted.then])):
        if type(size) is not int or size < 1:
            raise UsageError(f"{node.name}: a world size must be 1 or more, as in ranks(2, 4)")
    for name in _SETTINGS:
        setting(node, name)
    _settings.chosen("nodes", wanted.then_nodes, f"{node.name}: the mark's then_nodes:")
    if wanted.then_nodes and not wanted.then:
        raise UsageError(f"{node.name}: then_nodes is for a second stage: add then=SIZE")
    if not wanted.init and (wanted.rpc or wanted.backend):
        raise UsageError(f"{node.name}: with init=False the test starts its own group and RPC")
    if wanted.continuous and wanted.then:
        raise UsageError(f"{node.name}: `then` needs new ranks, so it cannot be continuous")
    return wanted


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: run the test on each number of ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        wanted = ranks_of(metafunc.definition, metafunc.fixturenames)
    except UsageError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    if wanted is not None and wanted.sizes:
        metafunc.fixturenames.append(SIZE)
        ids = [f"ranks{size}" for size in wanted.sizes]
        metafunc.parametrize(SIZE, wanted.sizes, ids=ids, indirect=True)


def _require_even_nodes(item: pytest.Item) -> None:
    """A size that only an instance knows is looked at when the test runs."""
    cls = getattr(item, "cls", None)
    own = inspect.getattr_static(cls, "nodes", None)
    nodes = setting(item, "nodes") or (own if type(own) is int else _settings.current().nodes)
    if nodes <= 1:
        return

    def require_even(size: int, nodes: int) -> None:
        try:
            _settings.require_even(size, nodes)
        except UsageError as error:
            raise UsageError(f"{item.name}: {error}") from None

    wanted = ranks_of(item, getattr(item, "fixturenames", ()))
    if cls and issubclass(cls, unittest.TestCase):
        declared = inspect.getattr_static(cls, "world_size", None)
        if hasattr(cls, "MAIN_PROCESS_RANK") and type(declared) is int and declared > 0:
            require_even(declared, nodes)
        elif wanted and wanted.sizes:
            require_even(wanted.sizes[0], nodes)
    elif wanted:
        require_even(size_of(item, wanted), nodes)
        require_even(wanted.then or 0, wanted.then_nodes or nodes)
    elif size := _settings.current().torchrun:
        require_even(size, nodes)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    for item in report.result:
        try:
            if isinstance(item, pytest.Function):
                _require_even_nodes(item)
        except UsageError as error:
            return pytest.CollectReport(report.nodeid, "failed", str(error), [])
    return report


def size_of(item: pytest.Item, wanted: Ranks) -> int:
    if len(wanted.sizes) == 1:  # which may come from the marks of one pytest.param
        return wanted.sizes[0]
    size: int | None = getattr(getattr(item, "callspec", None), "params", {}).get(SIZE)
    if wanted.sizes and size not in wanted.sizes:
        raise UsageError(f"{item.name}: the ranks mark of one pytest.param takes one world size")
    return size or _settings.current().world_size


def setting(item: pytest.Item, name: str) -> Any:
    """From the closest mark that gives it: a module's counts, though a test has its own size."""
    given = (mark.kwargs.get(name) for mark in _marks(item))
    value = next((each for each in given if each is not None), None)
    if name == "faults" and value is not None:
        return _settings.faults_in(value, item.name)
    return _settings.chosen(name, value, f"{item.name}: the mark's")


def settings(item: pytest.Item) -> dict[str, Any]:
    return {name: setting(item, name) for name in _SETTINGS} if _marks(item) else {}


def size_of_method(item: pytest.Item) -> int | None:
    """The size that a mark gives a method of a unittest class, whose base decides the rest."""
    wanted = ranks_of(item, ())
    if wanted is None:
        return None
    if len(wanted.sizes) > 1:
        raise UsageError(f"{item.name}: a unittest class has one world size; subclass it for each")
    if wanted != Ranks(wanted.sizes, **{name: getattr(wanted, name) for name in _SETTINGS}):
        raise UsageError(
            f"{item.name}: on a unittest class the ranks mark takes only a world size, "
            f"{', '.join(_SETTINGS)}; "
            "use with_comms(rpc=, backend=) or MultiProcContinuousTest for the rest"
        )
    return wanted.sizes[0] if wanted.sizes else None


@pytest.fixture(name=SIZE)
def _size(request: pytest.FixtureRequest) -> Any:
    return request.param


@pytest.fixture(scope="session")
def world(pytestconfig: pytest.Config) -> "World":
    """This rank's `rank`, `size`, `device` and ready `group`. A test that uses it runs on ranks."""
    if WORLD not in pytestconfig.stash:
        raise UsageError("`world` exists only on ranks: mark the test function @pytest.mark.ranks")
    return pytestconfig.stash[WORLD]
