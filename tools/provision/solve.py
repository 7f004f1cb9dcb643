"""Solves the `environments.toml` files into the lock files. Needs Python 3.11."""

from __future__ import annotations

import argparse
import asyncio
import re
import tempfile
from dataclasses import replace
from typing import Any

import tomllib

from . import bootstrap, cache, locks

# The oldest system that the locks must run on. Without it the solver would use this machine's.
_SYSTEM = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


def main() -> None:
    specs = tomllib.loads((locks.CHECKOUT / "third_party/environments.toml").read_text())
    packaged = tomllib.loads((locks.PACKAGED / "environments.toml").read_text())["environments"]
    environments = specs["environments"] | packaged
    parser = argparse.ArgumentParser("tools/lock", description="Regenerates the lock files.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(environments)} (default: all)")
    parser.add_argument(
        "--skip-torch-index",
        action="store_true",
        help="where PyTorch's own index is out of reach: pin its torch without hashes",
    )
    parser.add_argument(
        "--keep-pins",
        action="store_true",
        help="after adding or removing a `pypi` requirement: leave every other package as it is",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in environments]:
        parser.error(f"unknown environment {unknown[0]!r}; choose from {', '.join(environments)}")
    for name, spec in environments.items():
        if not options.names or {name, spec.get("on_top_of")} & set(options.names):
            cache.say(f"solving {name}")
            parts = [spec, *(specs["parts"][part] for part in spec.get("include", []))]
            merged = {
                key: [item for part in parts for item in part.get(key, [])]
                for key in ("conda", "pypi")
            }
            home = locks.PACKAGED if name in packaged else locks.DIRECTORY
            path = home / f"{name}.json"
            kept = locks.loads(path.read_text()) if options.keep_pins and path.exists() else None
            path.write_text(_solve(spec | merged, options.skip_torch_index, kept).dumps())


def _solve(spec: dict[str, Any], skip_torch_index: bool, kept: locks.Lock | None) -> locks.Lock:
    conda = kept.conda if kept else _solve_conda(spec["conda"])
    lock = locks.Lock(conda, torch_index=spec.get("torch_index"))
    if not spec["pypi"]:
        return lock
    base = locks.read(spec["on_top_of"]) if "on_top_of" in spec else locks.Lock()
    python = spec.get("python") or next(p.version for p in lock.conda if p.name == "python")
    requirements, index, unhashed = spec["pypi"], lock.torch_index, []
    if index and skip_torch_index:
        (pin,) = (line for line in requirements if line.startswith("torch=="))
        requirements, index = [line for line in requirements if line != pin], None
        unhashed = [locks.Wheel("torch", pin.removeprefix("torch=="), [])]
    pins = [f"{wheel.name}=={wheel.version}" for wheel in base.pypi]
    # A noarch Python package from conda stands in for the wheel, if it is the same release.
    from_conda = {
        (re.sub(r"[_.]", "-", package.name), package.version)
        for package in [*lock.conda, *base.conda]
        if package.noarch == "python"
    }
    pinned = {(wheel.name, wheel.version): wheel for wheel in kept.pypi} if kept else {}
    held = dict([*from_conda, *pinned]) if kept else {}
    with tempfile.NamedTemporaryFile("w") as file:
        print(
            *(f"{name}=={version}" for name, version in held.items()),
            sep="\n",
            file=file,
            flush=True,
        )
        holding = f"--constraints={file.name}"
        wheels = _solve_wheels([*requirements, *pins], python, index, holding)
        if alone := spec.get("pypi_alone"):
            wheels += _solve_wheels(alone, python, index, holding, "--no-deps")
    wheels = [pinned.get((wheel.name, wheel.version), wheel) for wheel in wheels]
    wheels = [w for w in wheels if w not in base.pypi and (w.name, w.version) not in from_conda]
    return replace(lock, pypi=sorted([*wheels, *unhashed], key=lambda wheel: wheel.name))


def _solve_conda(specs: list[str]) -> list[locks.CondaPackage]:
    if not specs:
        return []
    rattler = bootstrap.rattler()
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.package.BuildString("0")
        )
        for name, version in _SYSTEM.items()
    ]
    channels, platforms = [bootstrap.conda_channel()], ["linux-64", "noarch"]
    try:
        records = asyncio.run(
            rattler.solve(channels, specs, platforms=platforms, virtual_packages=system)
        )
    except Exception as error:
        raise cache.ProvisionError(f"solving {specs} failed: {error}") from error
    packages = [
        locks.CondaPackage(
            name=record.name.normalized,
            version=record.file_name.rsplit("-", 2)[1],
            build=str(record.build),
            subdir=record.subdir,
            extension=".conda" if record.file_name.endswith(".conda") else ".tar.bz2",
            noarch="python" if record.noarch.python else None,
            size=record.size,
            sha256=record.sha256.hex(),
        )
        for record in records
    ]
    return sorted(packages, key=lambda package: package.name)


def _solve_wheels(
    requirements: list[str], python: str, index: str | None, *options: str
) -> list[locks.Wheel]:
    if index:
        options += (f"--torch-backend={index}",)
    solution = bootstrap.compile_wheels(
        "solving the wheels", requirements, python, "--format=pylock.toml", *options
    )
    return [
        locks.Wheel(
            package["name"],
            package["version"],
            sorted(wheel["hashes"]["sha256"] for wheel in package["wheels"]),
        )
        for package in tomllib.loads(solution)["packages"]
    ]
