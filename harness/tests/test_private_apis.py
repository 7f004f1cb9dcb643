"""Each private API of pytest and its plugins that the source uses is in the table of patches.

The scan knows no types, so it matches an attribute by its name alone. A method of a private class
whose name has no underscore looks public to it, and has to be declared by whoever uses it.
"""

import ast
import re
from pathlib import Path

import pytest

import rankwise
from rankwise import _patches
from rankwise._patches.table import PATCHES, Patch

PACKAGE = Path(rankwise.__file__).parent
TEXTS = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
# What our own classes define. A subclass in another file may use it through `self`.
OWN = {
    f"self.{method or attribute}"
    for text in TEXTS.values()
    for method, attribute in re.findall(r"def (_\w+)|self\.(_\w+)(?=[^(\n]*? = |: )", text)
}
# Their public names come from the top module, so anything deeper is private.
PRIVATE_MODULE = re.compile(
    r"_pytest\b|_hypothesis|(pytest\w*|pluggy|xdist)\.|hypothesis\.(?!strategies|errors)"
)
HANDLES_THEIR_OBJECTS = re.compile(
    r"(import|from) _?(pytest|pluggy|xdist|hypothesis)|def pytest_|[\"']pytest(_check)?[\"']"
)
PRIVATE_NAME = re.compile(r"_(?!rankwise)[a-z]\w*")
# Private names of Python's and torch's, in files that also handle pytest's objects.
NOT_THEIRS = {"_exit", "_getframe", "_replace", "_untyped_storage"}
THEIRS = [p for p in PATCHES if re.match(r"_?(pytest|pluggy|xdist|hypothesis)", p.owner)]


def imported(tree):
    """Each "module:name" that is taken from a private module, by an import or through one."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            whole = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            parent, _, name = whole.rpartition(".")
            if isinstance(node, ast.ImportFrom) and parent != "_pytest":
                if PRIVATE_MODULE.match(parent) or (name[0] == "_" and PRIVATE_MODULE.match(whole)):
                    yield f"{parent}:{name}"
            elif PRIVATE_MODULE.match(whole):  # a whole module: what counts is each use of it
                local = alias.asname or alias.name
                for use in ast.walk(tree):
                    if isinstance(use, ast.Attribute) and ast.unparse(use.value) == local:
                        yield f"{whole}:{use.attr}"


def private_names(tree):
    """Each attribute, keyword and string that is a private name, and not one of our own."""
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node) not in OWN:
            used.add(node.attr)
        elif isinstance(node, ast.keyword):
            used.add(str(node.arg))
        elif isinstance(node, ast.Constant):  # as given to getattr
            used.add(str(node.value))
    return filter(PRIVATE_NAME.fullmatch, used)


def undeclared(source):
    tree = ast.parse(source)
    missing = set(imported(tree)) - {f"{p.owner}:{name}" for p in THEIRS for name in p.names}
    declared = {name for p in THEIRS for name in (p.package, *p.names)}
    return missing | set(private_names(tree)) - declared - NOT_THEIRS


def sources():
    """The text of each file that can get hold of an object of pytest's or of a plugin's."""
    return {
        name: text
        for name, text in TEXTS.items()
        if name != "_patches/table.py"
        if name.startswith("_plugin/") or HANDLES_THEIR_OBJECTS.search(text)
    }


def test_each_private_name_in_the_source_is_declared():
    found = {name: undeclared(text) for name, text in sources().items()}
    assert {"_bazel/selection.py", "_rank/unheeded/soft_assertions.py"} <= found.keys()
    assert {name: names for name, names in found.items() if names} == {}


def test_each_declared_name_is_in_the_source():
    words = set(re.findall(r"\w+", " ".join(sources().values())))
    assert [name for patch in THEIRS for name in patch.names if name not in words] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from _pytest.runner import call_and_report", "_pytest.runner:call_and_report"),
        ("from _pytest import runner as r; r.call_and_report()", "_pytest.runner:call_and_report"),
        ("import _pytest.main; _pytest.main.wrap_session()", "_pytest.main:wrap_session"),
        ("from pluggy._callers import _multicall", "pluggy._callers:_multicall"),
        ("from pluggy import _callers", "pluggy:_callers"),
        ("from xdist.dsession import DSession", "xdist.dsession:DSession"),
        ("item.session._fixturemanager.parsefactories()", "_fixturemanager"),
        ("item._nodeid = 'other'", "_nodeid"),
        ("class Test(pytest.Item):\n def runtest(self): self._nodeid", "_nodeid"),
        ("getattr(config, '_inicache', None)", "_inicache"),
        ("pytest.TempPathFactory(_ispytest=True)", "_ispytest"),
    ],
)
def test_the_scan_finds_a_new_one(source, name):
    assert undeclared(source) == {name}


def test_what_is_declared_exists_in_the_installed_releases(monkeypatch):
    gone = Patch("_pytest.python:Function", ("_absent",), "try this")
    not_installed = Patch("pytest_absent", ("name",), "try that")
    monkeypatch.setattr(_patches, "PATCHES", [*THEIRS, gone, not_installed])
    (complaint,) = _patches.stale()
    assert "cannot try this with this version of pytest: " in complaint
    assert "_pytest.python:Function has no _absent" in complaint
