"""The development environment: the cpu runtime, the locked tools, and this checkout."""

from __future__ import annotations

import os
import re
from pathlib import Path

from . import bootstrap, cache, install, locks, runtime


def environment() -> Path:
    """Returns the prefix of a virtual environment on top of the cpu runtime."""
    base = runtime.locked("cpu") / "unpacked"
    lock = locks.read("dev")

    def build(prefix: Path) -> None:
        venv = ["-Im", "venv", "--without-pip", "--system-site-packages"]
        cache.run("creating the development environment", base / "bin/python", *venv, prefix)
        install.wheels("dev", lock, prefix)
        bootstrap.uv(
            "installing the checkout",
            *("install", "--quiet", "--python", prefix / "bin/python", "--no-deps"),
            *("--no-build-isolation", "--no-cache", "--editable", locks.CHECKOUT),
        )
        for program in (base / "bin").iterdir():
            _adopt(program, prefix / "bin" / program.name)

    project = (locks.CHECKOUT / "pyproject.toml").read_text()
    packaging = re.findall(r"(?ms)^\[(?:project|tool\.hatch).*?(?=^\[|\Z)", project)
    return cache.entry("dev", [str(base), lock.dumps(), str(locks.CHECKOUT), *packaging], build)


def activated(prefix: Path) -> dict[str, str]:
    """Returns the process environment in which `prefix` is the only Python."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONHOME", "PYTHONPATH")}
    path = f"{prefix}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return inherited | {"PATH": path, "PYTHONNOUSERSITE": "1", "VIRTUAL_ENV": str(prefix)}


def _adopt(program: Path, target: Path) -> None:
    """Offers a program of the runtime; its Python scripts must start on our interpreter."""
    if os.path.lexists(target) or not program.is_file():
        return
    with program.open("rb") as file:
        is_python_script = file.read(20).startswith(b"#!/bin/sh\n'''exec'")
    if is_python_script:
        target.write_bytes(program.read_bytes())
        target.chmod(0o755)
    else:
        target.symlink_to(program)
