"""Which changes to the environment in RANKWISE_TORCH make Bazel run the tests again."""

import importlib
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]


@pytest.fixture
def select(monkeypatch):
    """Gives the runtime's key in place of a packed runtime, and the paths that Bazel watches."""
    monkeypatch.syspath_prepend(CHECKOUT / "tools")
    runtime = importlib.import_module("provision.runtime")
    monkeypatch.setattr(runtime, "_build", lambda name, inputs, *_, **__: inputs)
    return lambda environment: runtime.select(str(environment))


@pytest.fixture
def site(tmp_path):
    """The packages of an environment in `tmp_path / "venv"`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    folder = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": f"{tmp_path}/venv"}))
    for name in ("torch", "pytest", "expecttest", "zstandard"):
        (folder / name).mkdir()
        (folder / name / "__init__.py").touch()
    return folder


def build(library, source, *options):
    library.parent.mkdir(exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-", *options]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("found_by", ["rpath", "LD_LIBRARY_PATH"])
def test_a_library_outside_the_environment_is_followed(
    select, site, tmp_path, monkeypatch, found_by
):
    outside = tmp_path / "vendor libraries"
    for version in (1, 2):
        build(outside / f"libccl.so.{version}", f"int sum(void) {{ return {version}; }}")
    (link := outside / "libccl.so").symlink_to("libccl.so.1")
    options = [f"-L{outside}", "-lccl"]
    if found_by == "rpath":
        options.append(f"-Wl,-rpath,{outside}")
    else:
        monkeypatch.setenv("LD_LIBRARY_PATH", str(outside))
    build(site / "torch/lib/libtorch.so", "int sum(void); int f(void) { return sum(); }", *options)

    first, watched = select(tmp_path / "venv")
    assert select(tmp_path / "venv")[0] == first
    build(outside / "libccl.so.1", "int sum(void) { return 3; }")
    rebuilt = select(tmp_path / "venv")[0]
    assert rebuilt != first
    link.unlink()
    link.symlink_to("libccl.so.2")
    assert select(tmp_path / "venv")[0] not in (first, rebuilt)
    assert str(link) in watched


def test_condas_list_of_packages_is_followed(select, site, tmp_path):
    (records := tmp_path / "venv/conda-meta").mkdir()
    (records / "mkl-2025.0-0.json").touch()
    before, watched = select(tmp_path / "venv")
    (records / "mkl-2025.0-0.json").rename(records / "mkl-2025.1-0.json")
    assert select(tmp_path / "venv")[0] != before
    assert str(records) in watched
