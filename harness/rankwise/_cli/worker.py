"""`rankwise worker`: checks its options, and then becomes a worker of a pool."""

import argparse
import os

from rankwise._hardware import names
from rankwise._pool import config, programs
from rankwise._provision import cache
from rankwise._settings import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        metavar="URL",
        default=f"grpc://{config.DEFAULT_ADDRESS}",
        help="grpcs://HOST:PORT, or grpc:// on loopback (default: %(default)s)",
    )
    parser.add_argument("--tls", metavar="DIR", help=f"holds {', '.join(config.CLIENT_FILES)}")
    parser.add_argument(
        "--hardware", choices=names(), help="default: this machine's accelerator, or else cpu"
    )
    parser.add_argument("--pool", help="the pool to join (default: the hardware's name)")
    parser.add_argument("--name", help="what to call this worker (default: after the host)")
    parser.add_argument("--dir", help="the worker's state (default: under ~/.cache/rankwise)")
    parser.add_argument(
        "--mount",
        metavar="PATH",
        action="append",
        default=[],
        help="show PATH to actions, read-only; may be repeated",
    )


def run(options: argparse.Namespace) -> int:
    hardware = options.hardware or _only_hardware()
    config.require_hardware(hardware)
    for mount in options.mount:
        if not os.path.exists(mount):
            raise UsageError(f"--mount {mount}: there is no such file or directory")
        if ":" in os.path.abspath(mount):
            raise UsageError(f"--mount {mount}: the sandbox cannot show a path with a colon")
    worker = config.WorkerConfig(
        server=_address(options.server, options.tls),
        hardware=hardware,
        pool=config.check_name("--pool", hardware if options.pool is None else options.pool),
        name=options.name and config.check_name("--name", options.name),
        directory=options.dir and os.path.abspath(options.dir),
        tls=options.tls and os.path.abspath(options.tls),
        mounts=[os.path.abspath(mount) for mount in options.mount],
    )
    try:
        python = programs.installed_python()
        # The worker takes over this process, so that signals reach it directly.
        os.execve(python, programs.command_for(python, worker), programs.environment())
    except (cache.ProvisionError, OSError) as error:
        raise UsageError(str(error)) from error


def _only_hardware() -> str:
    accelerators = [kind for kind in config.hardware_here() if kind != "cpu"]
    if len(accelerators) > 1:
        raise UsageError(f"this machine has {' and '.join(accelerators)}; choose with --hardware")
    return accelerators[0] if accelerators else "cpu"


def _address(url: str, tls: str | None) -> str:
    scheme, _, address = url.rpartition("://")
    if scheme not in ("", "grpc", "grpcs"):
        raise UsageError(f"--server {url}: the scheme must be grpcs, or grpc on loopback")
    host, _ = config.split_address(address)
    cure = f"copy {', '.join(config.CLIENT_FILES)} from the server's --tls directory"
    if tls and scheme == "grpc":
        raise UsageError(f"--server {url} is not secured; with --tls, write grpcs://{address}")
    if tls:
        config.require_files(tls, config.CLIENT_FILES, cure)
    elif scheme == "grpcs" or not config.is_loopback(host):
        raise UsageError(f"a worker joins {url} only with TLS: {cure}, and add --tls DIR")
    return address
