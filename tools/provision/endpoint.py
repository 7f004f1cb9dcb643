"""Checks that the Remote Execution endpoint answers. Bazel waits minutes for a silent one."""

from __future__ import annotations

import shlex
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from . import cache

_COMMANDS = {"build", "coverage", "run", "test"}
# An HTTP/2 server answers this with its settings, and a TLS server by hanging up.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SECONDS = 8


def require_reachable(arguments: list[str], workspace: Path) -> None:
    if (url := _endpoint(arguments, workspace)) is None:
        return
    try:
        parts = urlsplit(url if "://" in url else f"grpcs://{url}")
        address = parts.hostname, parts.port or 443
    except ValueError:
        return
    if parts.scheme not in ("grpc", "grpcs") or not parts.hostname:
        return
    try:
        with socket.create_connection(address, _SECONDS) as connection, suppress(ConnectionError):
            connection.sendall(_GREETING)
            connection.recv(1)
    except OSError as error:
        raise cache.ProvisionError(
            f"--config=remote: nothing answers at {url} ({error.strerror or error}). Start a local "
            "pool with `./bazelw run //:rankwise -- pool up`, or name another endpoint in "
            "user.bazelrc: build:remote --remote_executor=grpcs://HOST:PORT"
        ) from None


def _endpoint(arguments: list[str], workspace: Path) -> str | None:
    """Returns None unless it is plain which endpoint Bazel will use."""
    arguments = _joined(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    if "--config=remote" not in arguments or not _COMMANDS & set(arguments):
        return None
    configured = []
    files = [Path("/etc/bazel.bazelrc"), workspace / ".bazelrc", workspace / "user.bazelrc"]
    for path in [*files, *([] if "--nohome_rc" in arguments else [Path.home() / ".bazelrc"])]:
        for line in path.read_text(errors="replace").splitlines() if path.is_file() else []:
            try:
                head, *words = _joined(shlex.split(line, comments=True)) or [""]
            except ValueError:
                return None
            if head.endswith("import") and words != ["%workspace%/user.bazelrc"]:
                return None
            if head == "build:remote":
                configured += words
            elif any(word.startswith(("--remote_executor", "--remote_proxy")) for word in words):
                return None
    index = arguments.index("--config=remote")
    flags = [*arguments[:index], *configured, *arguments[index:]]
    indirect = ("--remote_proxy", "--bazelrc", "--ignore_all_rc_files", "--noworkspace_rc")
    if any(flag.startswith(indirect) for flag in flags):
        return None
    urls = [flag.partition("=")[2] for flag in flags if flag.startswith("--remote_executor=")]
    return urls[-1] if urls else None


def _joined(words: list[str]) -> list[str]:
    """Bazel takes `--flag value` for `--flag=value`."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in ("--config", "--remote_executor"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
