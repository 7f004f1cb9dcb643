"""The system calls behind namespaces. Python has some of them only since 3.12."""

import contextlib
import ctypes
import os
import re
from pathlib import Path

_USER, _DIRECTORIES = 0x10000000, 0x200
KINDS = {"net": 0x40000000, "uts": 0x04000000, "mnt": 0x00020000}

_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_NEEDED = 1 << 12 | 1 << 18 | 1 << 21  # CAP_NET_ADMIN, CAP_SYS_CHROOT and CAP_SYS_ADMIN
_CAPABILITY_VERSION = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object, about: str = "") -> None:
    if getattr(_libc, name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}", about or None)


def is_privileged() -> bool:
    held = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0]
    return int(held, 16) & _NEEDED == _NEEDED


def own_users() -> None:
    """Move into a new user namespace, as the same user.

    A root without capabilities, as on a pool, may not keep its number. It keeps its files, and
    they and it then show as nobody's.
    """
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with contextlib.suppress(PermissionError):
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")


def has_user_number() -> bool:
    """Whether our uid is mapped. If not, no file can be made in what `mount_memory` mounts."""
    return bool(Path("/proc/self/uid_map").read_text())


def own_directories() -> None:
    """Stops sharing the root and working directory with other threads, as `enter` requires."""
    _call("unshare", _DIRECTORIES)


def unshare(*kinds: str) -> None:
    _call("unshare", sum(KINDS[kind] for kind in kinds))
    if "mnt" in kinds:  # the machine's new mounts still come in, and none of ours goes out
        _mount("", "/", "", _RECURSIVE | _SLAVE)


def hold(kind: str) -> int:
    """A descriptor of the namespace that this process is in."""
    return os.open(f"/proc/self/ns/{kind}", os.O_RDONLY)


def enter(*namespaces: str) -> None:
    for path in namespaces:
        with open(path, "rb") as namespace:
            _call("setns", namespace.fileno(), 0)


def _mount(source: str, target: str, kind: str, flags: int) -> None:
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), None, about=target)


def bind(source: str, target: str) -> None:
    _mount(source, target, "", _BIND | _RECURSIVE)


def mount_memory(target: str) -> None:
    _mount("tmpfs", target, "tmpfs", 0)


def drop_capabilities() -> None:
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
