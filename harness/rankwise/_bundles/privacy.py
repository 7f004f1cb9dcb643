"""What may leave the machine in a bundle: which variables, options and files."""

import os
import re
from collections.abc import Mapping

from rankwise import _hardware, _secrets
from rankwise._secrets import rules

# Besides those that each kind of hardware declares.
_ALLOWED = re.compile(
    r"(TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|ATEN|C10D?|OMP|MPIR_CVAR|OMPI_MCA)_[A-Z0-9a-z_]+"
    r"|PYTHON(HASHSEED|OPTIMIZE|WARNINGS|DEVMODE|UTF8)|TZ"
)
# These name more variables to keep: the user's own, and those that a Bazel target declares.
_MORE = ("RANKWISE_BUNDLE_ENV", "RANKWISE_TARGET_ENV")
_SECRET_FILE = re.compile(
    r"\.env(\..*)?|.*\.(env|pem|key|p12|pfx|keytab)|id_(rsa|dsa|ecdsa|ed25519)|\.netrc|\.pypirc"
    r"|(.*[-_.])?(secrets?|credentials?|passwords?|token)(\.(?!py$)\w+)?",
    re.IGNORECASE,
)
_OF_THE_MACHINE = re.compile(r".*_(IFNAME|IFACE|HCA|VISIBLE_DEVICES|CORETYPE|L2_SIZE)")


def is_secret_file(path: str) -> bool:
    names = {os.path.basename(path), os.path.basename(os.path.realpath(path))}
    return any(map(_SECRET_FILE.fullmatch, names))


def allowed(environment: Mapping[str, str]) -> dict[str, str]:
    named = {name.strip() for source in _MORE for name in environment.get(source, "").split(",")}
    prefixes = tuple(each for kind in _hardware.kinds() for each in kind.recorded_prefixes)
    secrets = [value for pair in environment.items() for _, value in rules.in_variable(*pair)]
    return {
        name: value
        for name, value in sorted(environment.items())
        if name in named or name.startswith(prefixes) or _ALLOWED.fullmatch(name)
        if not rules.is_secret_name(name) and _secrets.cut(value) == value
        if not any(each in value for each in secrets if len(each) >= rules.SHORTEST)
    }


def is_portable(name: str, value: str) -> bool:
    """Whether a variable means the same on another machine, so that a rerun should set it."""
    if any(name in (*kind.masks, *kind.numbering_variables) for kind in _hardware.kinds()):
        return False
    return not (_OF_THE_MACHINE.fullmatch(name) or value.startswith("/"))
