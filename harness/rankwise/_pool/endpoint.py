"""Finds the pool that Bazel's flags name, and checks that it answers.

Bazel itself would wait minutes for a silent pool, so bazelw runs this first, on the host's Python.
"""

import shlex
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from rankwise._provision import cache

from .offers import COMMIT_WORKFLOW

_COMMANDS = {"build", "coverage", "run", "test"}
TLS_FLAGS = ("tls_certificate", "tls_client_certificate", "tls_client_key")
_FLAGS = ("remote_executor", *TLS_FLAGS)
# An HTTP/2 server answers this with its settings, and a TLS server by hanging up.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SECONDS = 8


def require_reachable(arguments: list[str], workspace: Path) -> None:
    url = remote_flags(arguments, workspace).get("remote_executor", "")
    if (address := address_of(url)) is None:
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


def commit_flags(commit: str) -> list[str]:
    """Flags that take a commit to a pool's workers, and are no part of any action."""
    headers = {"workflow": COMMIT_WORKFLOW, "actor": "bazel", "subject": commit}
    return [f"--remote_exec_header=x-request-{name}={value}" for name, value in headers.items()]


def address_of(url: str) -> tuple[str, int] | None:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"grpcs://{url}")
        if parts.scheme in ("grpc", "grpcs") and parts.hostname:
            return parts.hostname, parts.port or 443
    return None


def find_fault(flags: Mapping[str, str], workspace: Path) -> tuple[str, str] | None:
    """Connects as Bazel would. Returns what went wrong, and the cure."""
    url, context = flags["remote_executor"], None
    if (address := address_of(url)) is None:
        return "is not an address that can be checked", "Write it like grpcs://HOST:PORT."
    copy = "Copy ca.crt, client.crt and client.key from the server's --tls directory"
    copy += ", and name them in user.bazelrc as `rankwise pool up` prints."
    if not url.startswith("grpc://"):
        authority, certificate, key = (flags.get(name) for name in TLS_FLAGS)
        try:
            context = ssl.create_default_context(cafile=authority and workspace / authority)
            if certificate:
                context.load_cert_chain(workspace / certificate, key and workspace / key, "")
        except OSError as error:
            return f"has certificates here that cannot be read: {error.strerror}", copy
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in Bazel
        context.set_alpn_protocols(["h2"])
    try:
        connection = socket.create_connection(address, _SECONDS)
    except OSError as error:
        cure = "Run `rankwise pool up` there, and check its --listen and the firewall."
        return f"does not answer: {error.strerror or error}", cure
    try:
        if context:
            connection = context.wrap_socket(connection, server_hostname=address[0])
        connection.sendall(_GREETING)
        if connection.recv(9)[3:4] == b"\4":
            return None
    except ssl.SSLCertVerificationError as error:
        cure = f"Use a name that its certificate has. {copy}"
        return f"is not trusted: {error.verify_message}", cure
    except OSError:
        pass
    finally:
        connection.close()
    if context:
        return "does not accept this client's certificate, or has no TLS", copy
    return "does not speak plain gRPC", f"If it has TLS, write grpcs://. {copy}"


def remote_flags(arguments: list[str], workspace: Path) -> dict[str, str]:
    """The values of the endpoint's and the certificates' flags, as Bazel would see them.

    The result is empty if the command is not remote. It is also empty if the rc files do something
    that we do not follow, such as an import: a wrong guess would refuse a command that works.
    """
    arguments = _joined(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    if "--config=remote" not in arguments or not _COMMANDS & set(arguments):
        return {}
    configured = []
    files = [Path("/etc/bazel.bazelrc"), workspace / ".bazelrc", workspace / "user.bazelrc"]
    for path in [*files, *([] if "--nohome_rc" in arguments else [Path.home() / ".bazelrc"])]:
        for line in path.read_text(errors="replace").splitlines() if path.is_file() else []:
            try:
                head, *words = _joined(shlex.split(line, comments=True)) or [""]
            except ValueError:
                return {}
            if head.endswith("import") and words != ["%workspace%/user.bazelrc"]:
                return {}
            if head == "build:remote":
                configured += words
            elif any(word.startswith(("--remote_executor", "--remote_proxy")) for word in words):
                return {}
    index = arguments.index("--config=remote")
    flags = [*arguments[:index], *configured, *arguments[index:]]
    indirect = ("--remote_proxy", "--bazelrc", "--ignore_all_rc_files", "--noworkspace_rc")
    if any(flag.startswith(indirect) for flag in flags):
        return {}
    pairs = (flag.removeprefix("--").partition("=") for flag in flags)
    return {name: value for name, _, value in pairs if name in _FLAGS}


def _joined(words: list[str]) -> list[str]:
    """Bazel takes `--flag value` for `--flag=value`."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in [f"--{name}" for name in ("config", *_FLAGS)]:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
