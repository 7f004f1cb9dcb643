"""Chooses a bundle's files: a Bazel test's runfiles, or what a pytest run was seen to use."""

import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from rankwise._bundles import opened, privacy
from rankwise._formats.archive import File
from rankwise._formats.schema import BundleLayout
from rankwise._provision import requirements

_MOST_IN_FILE, _MOST_IN_ALL, _MOST_FILES = 16 << 20, 32 << 20, 5000
_PACKAGE = Path(os.path.abspath(__file__)).parents[1]
_OWN_CONFIGURATIONS = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SHARED_CONFIGURATIONS = ("pyproject.toml", "tox.ini", "setup.cfg")  # with a section for pytest
_SECTION = re.compile(rb"^\s*\[\s*(tool[.:])?pytest\b", re.MULTILINE)
_NEVER = {"__main__", "__mp_main__", "sitecustomize", "usercustomize", "torch", "torchgen"}
_BYTECODE = re.compile(r"/__pycache__/([^/.]+)\.[^/]*\.pyc$")
_LITERAL = re.compile(r"""["']([\w./-]{1,200}\.\w{1,12})["']""")


@dataclass
class Selection:
    base: Path
    layout: BundleLayout
    files: dict[str, File] = field(default_factory=dict)
    omitted: dict[str, str] = field(default_factory=dict)
    _size: int = 0

    def add(self, path: Path) -> None:
        name = os.path.relpath(path, self.base)
        if name in self.files or name in self.omitted or not os.path.isfile(path):
            return
        try:
            size = path.stat().st_size
            if privacy.is_secret_file(str(path)):
                self.omitted[name] = "its name suggests a secret"
            elif size > _MOST_IN_FILE:
                self.omitted[name] = f"it has more than {_MOST_IN_FILE >> 20} MiB"
            elif self._size + size > _MOST_IN_ALL or len(self.files) >= _MOST_FILES:
                self.omitted[name] = "the bundle was full"
            else:
                self.files[name] = File(path.read_bytes(), os.access(path, os.X_OK))
                self._size += size
        except OSError as error:
            self.omitted[name] = error.strerror or "it could not be read"

    def mentions(self, text: str) -> bool:
        wanted = os.fsencode(text)
        return any(wanted in file.data for name, file in self.files.items() if name.endswith(".py"))


def _begin(
    base: Path, file: Path, root: Path, here: Path, imports: Iterable[Path], ini: Path | None
) -> Selection:
    def name(path: Path) -> str:
        return os.path.relpath(path, base)

    roots = tuple(dict.fromkeys(name(path) for path in imports if path.is_relative_to(base)))
    selection = Selection(
        base, BundleLayout(name(file), name(root), name(here), roots, name(ini) if ini else None)
    )
    for path in filter(None, (file, ini)):
        selection.add(path)
    return selection


def configuration_among_runfiles(root: Path, sources: list[str]) -> Path | None:
    """The file that plain pytest would obey, if it is among the runfiles.

    Left to search, pytest would climb out of the runfiles and obey a file that Bazel ignores.
    """
    common = Path(os.path.commonpath([os.path.dirname(source) for source in sources] or [""]))
    for folder in (common, *common.parents):
        for name in (*_OWN_CONFIGURATIONS, *_SHARED_CONFIGURATIONS):
            path = root / folder / name
            if path.is_file() and (
                name in _OWN_CONFIGURATIONS or _SECTION.search(path.read_bytes())
            ):
                return path
    return next(filter(Path.is_file, (root / name for name in _SHARED_CONFIGURATIONS)), None)


def of_runfiles(root: Path, file: Path, launcher: Path, since: float) -> Selection:
    """Everything but the runtime, rankwise itself, and what the tests wrote after `since`."""
    runfiles = root.parent
    imports = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    ini = configuration_among_runfiles(root, [os.path.relpath(file, root)])
    selection = _begin(runfiles, file, root, root, imports, ini)
    found = [
        path
        for path in _walk(runfiles, ())
        if path not in (launcher, runfiles / "MANIFEST")
        and not path.is_relative_to(_locks_folder())
        if path.is_symlink() or path.stat().st_mtime < since
    ]
    for path in sorted(found, key=lambda path: (path.suffix != ".py", path.stat().st_size)):
        selection.add(path)
    return selection


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    ours = real == _PACKAGE.resolve() or (folder / "runtime.tar.zst").exists()
    if (folder / requirements.PINS).is_file():  # a rerun installs the packages again
        yield folder / requirements.PINS
    elif not (ours or real in above or folder.name == "__pycache__"):
        for path in folder.iterdir():
            if path.is_dir():
                yield from _walk(path, (*above, real))
            elif path.is_file():
                yield path


def _locks_folder() -> Path:
    return _PACKAGE.parents[1] / "third_party/locks"


def locks(hardware: str) -> dict[str, File]:
    """The locks that install a Bazel test's runtime, and the one for a rerun on CPUs."""
    paths = [_locks_folder() / f"{kind}.json" for kind in {hardware, "cpu"}]
    return {path.name: File(path.read_bytes()) for path in paths if path.is_file()}


def built() -> dict[str, File]:
    """The libraries that Bazel compiled into rankwise, each with its C++ source."""
    libraries = list(_PACKAGE.rglob("*.so"))
    beside = [each for path in libraries for each in path.parent.iterdir()]
    paths = libraries + [path for path in beside if path.suffix in (".cpp", ".h")]
    return {str(path.relative_to(_PACKAGE)): File(path.read_bytes()) for path in paths}


@dataclass(frozen=True)
class Usage:
    """What is known of the files in a pytest run."""

    root: Path
    directory: Path
    configuration: Path | None
    plugins: Sequence[ModuleType]  # conftest files share one name in sys.modules
    test_files: Collection[Path]
    opened: Mapping[str, bool]  # as `opened.Listener` is told


def of_usage(usage: Usage, file: Path) -> Selection:
    modules = dict(_first_party([*list(sys.modules.values()), *usage.plugins]))
    read = [_source_of(path) for path, made in usage.opened.items() if not made]
    search = [Path(os.path.abspath(entry)) for entry in sys.path]
    search = [entry for entry in search if not opened.is_installed(f"{entry}/")]
    # A rank's own late imports are known only as files that it opened.
    late = [p for p in read if p.suffix == ".py" and any(map(p.is_relative_to, search))]
    code = [*modules, *late]
    places = [usage.root, usage.directory, file.parent, *modules.values()]
    places += [entry for entry in search if any(path.is_relative_to(entry) for path in late)]
    places += [usage.configuration.parent] if usage.configuration else []
    imports = [e for e in [*search, *modules.values()] if any(p.is_relative_to(e) for p in code)]
    base = Path(os.path.commonpath(places))
    selection = _begin(base, file, usage.root, usage.directory, imports, usage.configuration)

    others = set(usage.test_files) - {file}
    for path in code:
        if path not in others:
            selection.add(path)
    # Of the other test files, only those that this one may import.
    while wanted := {path for path in others if selection.mentions(path.stem)}:
        others -= wanted
        for path in wanted:
            selection.add(path)
    homes = [place for place in places if place != Path("/")]
    for path in [*reversed(read), *_named_in([file, *_conftests(modules, file)], usage)]:
        home = next((home for home in homes if path.is_relative_to(home)), None)
        if home and path not in others and not usage.opened.get(str(path)):
            hidden = [part for part in path.relative_to(home).parts if part.startswith(".")]
            if not hidden:
                selection.add(path)
            elif hidden[0] not in (".pytest_cache", ".git") and os.path.isfile(path):
                selection.omitted.setdefault(os.path.relpath(path, base), "it is hidden")
    return selection


def _first_party(modules: Iterable[object]) -> Iterator[tuple[Path, Path]]:
    """Each module's file, and the folder that it was imported from."""
    for module in modules:
        # Not getattr: a lazy module would load, and a mock would answer.
        attributes = vars(module) if type(module) is ModuleType else {}
        name, file = str(attributes.get("__name__")), attributes.get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file) or opened.is_installed(file):
            continue
        if name.partition(".")[0] not in _NEVER and os.path.isfile(file):
            path = Path(os.path.abspath(file))
            depth = name.count(".") + (path.stem == "__init__")
            yield path, path.parents[min(depth, len(path.parents) - 1)]


def _source_of(path: str) -> Path:
    return Path(_BYTECODE.sub(r"/\1.py", path))


def _conftests(modules: Iterable[Path], file: Path) -> list[Path]:
    return [p for p in modules if p.name == "conftest.py" and file.is_relative_to(p.parent)]


def _named_in(sources: Iterable[Path], usage: Usage) -> Iterator[Path]:
    """Files that the source spells out. Native code and child processes open theirs unseen."""
    for source in filter(os.path.isfile, sources):
        try:
            names = set(_LITERAL.findall(importlib.util.decode_source(source.read_bytes())))
        except (SyntaxError, ValueError):
            continue
        for folder in {source.parent, usage.directory}:
            yield from (Path(os.path.abspath(folder / name)) for name in sorted(names))
