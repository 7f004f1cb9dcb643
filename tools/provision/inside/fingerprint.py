"""Usage: fingerprint.py MODULE... Describes this interpreter's environment as JSON.

The JSON names the modules that are missing, the paths that hold the environment's code, and a
digest of those paths. Bazel watches the paths, and the digest becomes part of each test's key.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path


def _locations(module: str) -> list[str]:
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec.origin and spec.has_location else []


def _code_paths(modules: list[str]) -> list[Path]:
    sites = [path for path in sys.path if path in site.getsitepackages()]
    paths = [sys.executable, *sites]
    # Editable installs live elsewhere: behind an import hook, or on a path from a .pth file.
    hooked = [
        name
        for distribution in importlib.metadata.distributions()
        if '"editable"' in (distribution.read_text("direct_url.json") or "")
        for name in (distribution.read_text("top_level.txt") or "").split()
    ]
    for module in [*modules, *hooked]:
        paths += _locations(module)
    for entry in sys.path:
        if entry not in sites and not entry.startswith(os.path.join(sys.base_prefix, "lib", "")):
            paths += [str(init.parent) for init in Path(entry).glob("*/__init__.py")]
            paths += [str(file) for kind in ("*.py", "*.so") for file in Path(entry).glob(kind)]
    found = {Path(path) for path in paths if os.path.exists(path)}
    return sorted(path for path in found if found.isdisjoint(path.parents))


def _files(path: Path, seen: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.name != "__pycache__" and path.resolve() not in seen:
        seen.add(path.resolve())
        for child in sorted(path.iterdir()):
            yield from _files(child, seen)


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256(sys.version.encode())
    for file in (file for path in paths for file in _files(path, set())):
        digest.update(os.fsencode(f"{file}\0{file.stat().st_size}\0"))
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


if __name__ == "__main__":
    missing = [module for module in sys.argv[1:] if not _locations(module)]
    code = [] if missing else _code_paths(sys.argv[1:])
    print(json.dumps({"missing": missing, "paths": list(map(str, code)), "digest": _digest(code)}))
