"""The lock files: names, versions and hashes, without addresses, so that any mirror serves."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .cache import ProvisionError

CHECKOUT = Path(__file__).resolve().parents[3]
# The locks in PACKAGED are installed with rankwise. DIRECTORY exists only in a checkout.
PACKAGED = Path(__file__).resolve().parent / "packaged"
DIRECTORY = CHECKOUT / "third_party/locks"


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    build: str
    subdir: str
    extension: str
    noarch: str | None
    size: int
    sha256: str

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.build}{self.extension}"


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    sha256: list[str]

    @property
    def requirement(self) -> str:
        hashes = (f"--hash=sha256:{digest}" for digest in self.sha256)
        return " ".join([f"{self.name}=={self.version}", *hashes])


@dataclass(frozen=True)
class Lock:
    conda: list[CondaPackage] = field(default_factory=list)
    pypi: list[Wheel] = field(default_factory=list)
    torch_index: str | None = None

    @property
    def requirements(self) -> str:
        return "".join(f"{wheel.requirement}\n" for wheel in self.pypi)

    def dumps(self) -> str:
        """Returns JSON with a package on each line, which keeps diffs readable."""

        def rows(packages: list[CondaPackage] | list[Wheel]) -> str:
            return ",".join(f"\n    {json.dumps(asdict(package))}" for package in packages)

        return (
            f'{{\n  "torch_index": {json.dumps(self.torch_index)},\n'
            f'  "conda": [{rows(self.conda)}\n  ],\n  "pypi": [{rows(self.pypi)}\n  ]\n}}\n'
        )


def loads(text: str | bytes) -> Lock:
    data = json.loads(text)
    return Lock(
        [CondaPackage(**package) for package in data["conda"]],
        [Wheel(**wheel) for wheel in data["pypi"]],
        data["torch_index"],
    )


def read(name: str) -> Lock:
    """Returns a lock that is fit to install."""
    paths = {path.stem: path for home in (DIRECTORY, PACKAGED) for path in home.glob("*.json")}
    if name not in paths:
        known = ", ".join(sorted(paths))
        raise ProvisionError(f"there is no lock named {name!r}; choose from {known}")
    lock = loads(paths[name].read_text())
    for wheel in lock.pypi:
        if not wheel.sha256:
            raise ProvisionError(
                f"the {name} lock pins {wheel.requirement} but has no hash for it yet. Run "
                f"`tools/lock {name}` on a machine that reaches PyTorch's package index, or "
                "supply your own build with --repo_env=RANKWISE_TORCH=PATH."
            )
    return lock
