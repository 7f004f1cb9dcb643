"""A script that starts a process of the pool. It runs with `python -I`, outside the package.

enter.py module NAME CONFIG              calls main(CONFIG) of that module of rankwise._pool
enter.py tether PARENT SIGNAL COMMAND... becomes COMMAND, which gets SIGNAL when PARENT dies
enter.py demote COMMAND...               becomes COMMAND, with root's files but not root's uid
"""

import os
import sys

_PR_SET_PDEATHSIG = 1
_CLONE_NEWUSER = 0x10000000
_NOBODY = 65534


def _module(name: str, config: str) -> int:
    import importlib.util

    # Putting the package's parent on sys.path would bring in the user's whole site-packages.
    package = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    spec = importlib.util.spec_from_file_location("rankwise", f"{package}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["rankwise"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rankwise"])
    from rankwise._settings import UsageError

    try:
        return int(importlib.import_module(f"rankwise._pool.{name}").main(config))
    except (UsageError, OSError) as error:
        print(f"rankwise: {error}", file=sys.stderr)
        return 2


def _tether(parent: str, number: str, *command: str) -> int:
    import ctypes
    import signal

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
    if os.getppid() != int(parent):
        return 1
    # Python ignores these two, and an ignored signal stays so in every descendant.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(command[0], command)


def _demote(*command: str) -> int:
    """PostgreSQL refuses uid 0. Another user could not read root's cache, so we renumber root."""
    import ctypes

    group = os.getegid()
    if ctypes.CDLL(None).unshare(_CLONE_NEWUSER) != 0:
        sys.exit("as root, a pool needs user namespaces; allow them, or run it as an ordinary user")
    maps = {"setgroups": "deny", "uid_map": f"{_NOBODY} 0 1", "gid_map": f"{_NOBODY} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    os.execv(command[0], command)


if __name__ == "__main__":
    sys.exit(globals()[f"_{sys.argv[1]}"](*sys.argv[2:]))
