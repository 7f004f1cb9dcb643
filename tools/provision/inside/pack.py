"""Usage: pack.py TREE ARCHIVE. Makes a prefix relocatable and reproducible, and archives it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import zstandard

# A shebang cannot be relative. So the shell runs the second line, which starts the Python beside
# the script, and Python reads that line as a string.
_SHEBANG = b"""#!/bin/sh\n'''exec' "$(dirname "$(readlink -f "$0")")/python" "$0" "$@" #'''\n"""
_INSTALLER_SHEBANG = re.compile(rb"#!/\S*/bin/python\S*\n|#!/bin/sh\n'''exec' .*\n' '''\n")
_NEVER_IMPORTED = re.compile(r"/site-packages/(numpy|sympy|networkx|mpmath)/(.*/)?tests/")
_BATCH = 200
_UNUSED = (
    "conda-meta",
    "CACHEDIR.TAG",
    ".lock",
    "share/doc",
    "share/info",
    "share/man",
    "lib/python*/site-packages/*.dist-info/direct_url.json",
    "lib/python*/site-packages/*.dist-info/uv_cache.json",
    "**/__pycache__",
)


def _replace(path: Path, content: bytes) -> None:
    """Installers hard-link files from their caches, so a file is never written in place."""
    mode = path.stat().st_mode
    path.unlink()
    path.write_bytes(content)
    path.chmod(mode)


def _forget_location(tree: Path) -> None:
    for path in [path for pattern in _UNUSED for path in tree.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for script in (tree / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            content = script.read_bytes()
            if match := _INSTALLER_SHEBANG.match(content):
                _replace(script, _SHEBANG + content[match.end() :])
    for record in tree.glob("lib/python*/site-packages/*.dist-info/RECORD"):
        lines = record.read_bytes().splitlines(keepends=True)
        local = re.compile(rb"\.\./|.*/(direct_url|uv_cache)\.json,")
        _replace(record, b"".join(line for line in lines if not local.match(line)))


def _compile(tree: Path) -> None:
    libraries = [path for path in tree.glob("lib/python3.*") if not path.is_symlink()]
    sources = sorted(str(path) for library in libraries for path in library.rglob("*.py"))
    sources = [source for source in sources if not _NEVER_IMPORTED.search(source)]
    # Unchecked hashes keep the bytecode valid whatever times the files get when unpacked.
    # Errors are ignored: packages ship a few files that are meant for other Pythons.
    command = [sys.executable, "-IBSm", "compileall", "-qq", "--invalidation-mode=unchecked-hash"]
    # Bytecode varies with what its process compiled before, so the batches are fixed.
    batches = [
        [*command, "-s", str(tree), *sources[start : start + _BATCH]]
        for start in range(0, len(sources), _BATCH)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(subprocess.call, stderr=subprocess.DEVNULL), batches))


def _archive(tree: Path, archive: Path) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.islnk():
            # Hard links become copies, since they depend on the state of the installer's cache.
            member.type, member.linkname = tarfile.REGTYPE, ""
            member.size = (tree / member.name).stat().st_size
        member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mtime = 946684800
        return member

    compressor = zstandard.ZstdCompressor(level=3, threads=-1, write_checksum=True)
    with (
        compressor.stream_writer(archive.open("wb")) as stream,
        tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 16) as tar,
    ):
        for name in sorted(os.listdir(tree)):
            tar.add(tree / name, name, filter=anonymous)


if __name__ == "__main__":
    prefix, output = map(Path, sys.argv[1:])
    _forget_location(prefix)
    _compile(prefix)
    _archive(prefix, output)
