"""Rules for the package as a whole, checked on its source."""

import ast
import dataclasses
import graphlib
import importlib.util
import json
import re
from collections import Counter, defaultdict
from importlib import metadata
from pathlib import Path

import driver

import rankwise
from rankwise._events.wire import Record

PACKAGE = Path(rankwise.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}


def running(node):
    """Every node that can run: all but the blocks under `if TYPE_CHECKING`."""
    yield node
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from running(child)


def imports_of(name):
    """The modules that one names in an import statement, inside functions too."""
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in running(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base


def test_no_files_import_each_other_in_a_circle():
    graph = {name: {each for each in imports_of(name) if each in FILES} for name in FILES}
    assert "rankwise._bazel.session" in graph["rankwise._bazel.monitor"]  # a local, relative one
    graphlib.TopologicalSorter(graph).prepare()


def test_each_import_of_our_own_names_a_module_that_exists():
    """An import inside a function fails only when it runs, and mypy ignores a missing module."""
    ours = [(n, each) for n in FILES for each in imports_of(n) if each.startswith("rankwise.")]
    assert [(name, each) for name, each in ours if each not in FILES] == []


def test_each_module_says_what_it_is_for():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_no_folder_holds_more_than_16_modules():
    sizes = Counter(path.parent for path in FILES.values() if path.stem != "__init__")
    assert {str(folder): size for folder, size in sizes.items() if size > 16} == {}


def in_events():
    """Each global of `_events` that is not one of Python's own, by its module and name."""
    modules = [importlib.import_module(n) for n in FILES if n.startswith("rankwise._events.")]
    return {
        f"{module.__name__.rpartition('.')[2]}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("__")
    }


def test_events_are_frozen_records():
    records = {
        each
        for each in in_events().values()
        if isinstance(each, type) and issubclass(each, Record) and each is not Record
    }
    assert len(records) > 30 and all(map(dataclasses.is_dataclass, records))
    # One is made for every call of a collective, and a frozen dataclass is slow to make.
    assert {each.__name__ for each in records if not each.__dataclass_params__.frozen} == {
        "Operation"
    }


def test_events_have_no_state():
    """A table such as ERRORS is a plain dict, so this looks for code that could change one."""
    changers = {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove"}
    changers |= {"setdefault", "update"}
    known, changed = in_events(), set()
    for name in (name for name in TREES if name.startswith("rankwise._events.")):
        module = name.rpartition(".")[2]
        for node in ast.walk(TREES[name]):
            assert not isinstance(node, ast.Global), name
            is_written = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if isinstance(node, ast.Subscript | ast.Attribute) and (
                is_written or getattr(node, "attr", "") in changers
            ):
                changed.add(f"{module}.{ast.unparse(node.value)}")
    empty = {name for name, value in known.items() if value in ([], {}, set())}
    # Each record's class enters itself there as it is defined, so that the wire can decode it.
    assert (changed & known.keys()) | empty == {"wire._TYPES"}


def test_each_class_name_has_one_meaning():
    homes = defaultdict(list)
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_no_text_is_multiplied_by_a_condition():
    def is_condition(node):
        return isinstance(node, ast.Compare | ast.BoolOp) or ast.unparse(node).startswith(
            ("bool(", "not ")
        )

    products = [
        f"{name}: {ast.unparse(node)}"
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if isinstance(node.left, ast.Constant | ast.JoinedStr | ast.List)
        if is_condition(node.right)
    ]
    assert products == []


def test_the_package_uses_each_of_its_dependencies():
    required = [each for each in metadata.requires("rankwise") if "extra ==" not in each]
    imported = {module.partition(".")[0] for name in FILES for module in imports_of(name)}
    providers = metadata.packages_distributions()
    used = {provider.lower() for module in imported for provider in providers.get(module, ())}
    assert {re.match(r"[\w-]+", each)[0] for each in required} - used == {"py-spy"}  # a program


def test_a_run_without_ranks_needs_nothing_heavy_or_private(tmp_path):
    source = """
        import atexit, json, pathlib, sys
        atexit.register(lambda: pathlib.Path("modules").write_text(json.dumps(list(sys.modules))))
        def test_passes(): pass
        def test_fails(): assert False
    """
    options = ["--rankwise-record=r.jsonl", "--rankwise-bundles=out", "--rankwise-max-skips=0"]
    driver.run_pytest(tmp_path, driver.write(tmp_path, source), *options)
    loaded = set(json.loads((tmp_path / "modules").read_text()))
    assert "rankwise._plugin.recording.failures" in loaded
    assert not loaded & {"torch", "rankwise._patches"}
    # pytest loads its private modules itself, so only our source can show whether we need them.
    ours = loaded & FILES.keys()
    assert not [name for name in ours if any(m.startswith("_pytest") for m in imports_of(name))]
