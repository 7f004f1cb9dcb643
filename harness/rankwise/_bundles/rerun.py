"""Lays a bundle out in a scratch folder, and runs its tests there or in a working tree."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from rankwise import _settings
from rankwise._bundles import machine, privacy
from rankwise._bundles.runtimes import Runtime
from rankwise._formats import run_record, schema
from rankwise._formats.archive import Bundle
from rankwise._provision import cache, requirements
from rankwise._settings import UsageError

_PACKAGE = Path(os.path.abspath(__file__)).parents[1]
# Of this shell's own settings, those that only say where things are.
_KEPT = ("RANKWISE_CACHE", "RANKWISE_MPIEXEC", "RANKWISE_LOG_DIR", "RANKWISE_TEST_INVENTORY")
_STEERING = ("RANKWISE_", "PYTEST_", "EXPECTTEST_", "RUNFILES_", "TEST_", "TESTBRIDGE_", "BUILD_W")
OPTIONS = (
    # By its module, since a locked runtime has no entry point for it.
    *("-p", "no:rankwise", "-p", "rankwise._plugin", "--maxfail=0"),
    *("-W", "ignore::pytest.PytestAssertRewriteWarning"),
)
# The tests run once, in the bundle's order. An empty value stands for the default.
_PLAIN_RUN = {
    **dict.fromkeys(("bundles", "retries", "repeat", "shuffle", "max_skips"), ""),
    "quarantined": "run",
    "quarantine": os.devnull,  # the runtime of an older bundle has nothing to decode one with
}


def find_working_tree(bundle: Bundle) -> Path:
    """The nearest folder, from this one up, that has the test's file where the bundle had it."""
    layout, here = bundle.manifest.layout, Path.cwd()
    file = os.path.relpath(layout.file, layout.root)
    for folder in (here, *here.parents):
        if (folder / file).is_file():
            return folder
    raise UsageError(f"there is no {file} in {here} or above it; run --working-tree in the project")


def counterpart(bundle: Bundle, tree: Path, name: str) -> Path:
    """Where a working tree has the bundle's file or folder `name`."""
    return Path(os.path.abspath(tree / os.path.relpath(name, bundle.manifest.layout.root)))


def copy_harness(scratch: Path) -> Path:
    """A folder to import this rankwise from, without the packages that are installed beside it."""
    shutil.copytree(_PACKAGE, scratch / "harness/rankwise", ignore=shutil.ignore_patterns("*.so"))
    return scratch / "harness"


class Rerun:
    def __init__(
        self,
        bundle: Bundle,
        scratch: Path,
        hardware: str,
        simulated: bool,
        runtime: Runtime | None,
        tree: Path | None,
        python: str | None = None,
    ) -> None:
        """`python` has another torch than the bundle's runtime, or than this interpreter."""
        self._has_other_torch = python is not None
        self.python = python or (runtime.python if runtime else sys.executable)
        self._bundle, self._manifest = bundle, bundle.manifest
        self._scratch, self._hardware, self._runtime = scratch, hardware, runtime
        self._simulated = simulated
        self._files = scratch / "files"
        # Runfiles hold more than the checkout has, so there the checkout is laid over them.
        self._tree = None if bundle.manifest.bazel else tree
        try:
            bundle.extract(self._files)
            if tree and bundle.manifest.bazel:
                _lay_over(self._files / bundle.manifest.layout.root, tree)
            self._provide_harness()
        except OSError as error:
            raise UsageError(f"cannot unpack the bundle in {scratch}: {error}") from None
        try:
            for name in bundle.manifest.layout.imports:
                requirements.install_again(self._files / name, self.python)
        except (cache.ProvisionError, OSError) as error:
            raise UsageError(f"cannot install the bundle's requirements: {error}") from None

    def _at(self, name: str) -> str:
        path = counterpart(self._bundle, self._tree, name) if self._tree else self._files / name
        return os.path.normpath(path)

    def _provide_harness(self) -> None:
        package = copy_harness(self._scratch) / "rankwise"
        if self._has_other_torch:  # what was compiled for the bundle's would not load
            return
        built = {package / name: file.data for name, file in self._bundle.built.items()}
        sources = [path for path in built if path.suffix != ".so"]
        unchanged = all(path.is_file() and path.read_bytes() == built[path] for path in sources)
        original = (self._manifest.hardware, self._manifest.simulated)
        if unchanged and self._runtime and (self._hardware, self._simulated) == original:
            for path in built.keys() - set(sources):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(built[path])

    def _environment(self) -> dict[str, str]:
        manifest, here = self._manifest, dict(os.environ)
        recorded = privacy.allowed(here | {"RANKWISE_BUNDLE_ENV": ""}).items()
        foreign = {name for name, value in recorded if privacy.is_portable(name, value)}
        found = {
            name: value
            for name, value in here.items()
            if name in _KEPT or not (name.startswith(_STEERING) or name in foreign)
        }
        found |= {n: v for n, v in manifest.environment.items() if privacy.is_portable(n, v)}
        found |= _settings.as_variables(self._settings())
        path = [str(self._scratch / "harness"), *map(self._at, manifest.layout.imports)]
        if self._runtime is None:
            path += map(os.path.abspath, filter(None, here.get("PYTHONPATH", "").split(os.pathsep)))
        else:
            found.pop("PYTHONHOME", None)
            found |= self._bazel_environment(self._runtime.prefix)
        return found | {"PYTHONPATH": os.pathsep.join(path)}

    def _settings(self) -> dict[str, str]:
        wanted = {
            **self._manifest.settings,
            "device": self._hardware,
            "simulate": str(self._simulated),
        }
        if "checks" not in wanted:  # it is older than `checks` and `seeds`, and had equal seeds
            wanted.setdefault("seeds", "same")
        if self._hardware == "cpu":
            wanted.pop("max_world_size", None)
        known = {name: text for name, text in wanted.items() if name in _settings.DECLARED}
        return known | {"schedule": self._manifest.schedule or ""}

    def _bazel_environment(self, prefix: Path) -> dict[str, str]:
        found = dict.fromkeys(("RUNFILES_DIR", "TEST_SRCDIR"), str(self._files))
        flags = ("PYTHONNOUSERSITE", "PYTHONUNBUFFERED", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
        found |= dict.fromkeys((*flags, "PYTHONDONTWRITEBYTECODE"), "1")
        for variable in ("TEST_TMPDIR", "TEST_UNDECLARED_OUTPUTS_DIR"):
            (self._scratch / variable).mkdir(exist_ok=True)
            found[variable] = str(self._scratch / variable)
        data = {"SSL_CERT_FILE": "ssl/cacert.pem", "PYTHONTZPATH": "share/zoneinfo"}
        found |= {
            n: os.environ.get(n, str(prefix / p)) for n, p in data.items() if (prefix / p).exists()
        }
        return found | {
            "TEST_WORKSPACE": self._manifest.layout.root,
            "TEST_TARGET": self._manifest.bazel.label if self._manifest.bazel else "",
            "PATH": f"{prefix}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        }

    def _python(self, module: str, argument: str) -> list[str]:
        return [self.python, "-m", f"rankwise._bundles.{module}", argument]

    def facts(self) -> dict[str, str]:
        """The machine as the rerun's interpreter sees it."""
        if self._runtime is None and not self._has_other_torch:
            return machine.facts(self._hardware, self._simulated)
        real = "cpu" if self._simulated else self._hardware
        command, environment = self._python("machine", real), self._environment()
        done = subprocess.run(command, cwd=self._scratch, env=environment, capture_output=True)
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").strip()
            raise UsageError(f"{self.python} does not start: {said}")
        return dict(json.loads(done.stdout))

    def run(self) -> run_record.RunRecord:
        """Run pytest on this terminal, and return its record."""
        layout, record = self._manifest.layout, self._scratch / "record.jsonl"
        ini = self._at(layout.configuration) if layout.configuration else os.devnull
        root, directory = self._at(layout.root), self._at(layout.directory)
        tests = [*self._manifest.before, self._manifest.test]
        earlier = [os.path.join(root, file) for file in schema.other_files(tests)]
        arguments = [*earlier, self._at(layout.file), *self._manifest.arguments, *OPTIONS]
        arguments += ["-c", ini if os.path.isfile(ini) else os.devnull, f"--rootdir={root}"]
        arguments.append(f"--confcutdir={self._at('.')}")
        plan = {
            "directory": directory if os.path.isdir(directory) else root,
            "arguments": arguments,
            "settings": self._settings() | _PLAIN_RUN | {"record": str(record)},
            "tests": tests,
        }
        (self._scratch / "plan.json").write_text(json.dumps(plan))
        command = self._python("replay", str(self._scratch / "plan.json"))
        code = wait_for(command, self._scratch, self._environment())
        if record.is_file() and record.stat().st_size:
            return run_record.read(record)
        return run_record.RunRecord(schema.Header(schema.now(), self._hardware), exit_code=code)


def wait_for(command: list[str], folder: Path, environment: Mapping[str, str]) -> int:
    """If we are told to stop, pytest ends its ranks before their files are removed."""
    sys.stdout.flush()
    process = subprocess.Popen(command, cwd=folder, env=environment)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.terminate()
        process.wait()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _lay_over(copy: Path, tree: Path) -> None:
    for entry in tree.iterdir():
        target = copy / entry.name
        if target.is_dir() and entry.is_dir():
            _lay_over(target, entry)
        elif not target.is_dir() and (target.exists() or entry.name != "conftest.py"):
            # Bazel would not load a conftest.py that the target does not declare.
            target.unlink(missing_ok=True)
            target.symlink_to(entry)
