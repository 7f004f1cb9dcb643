"""Installs the packages of a lock into a prefix, checking every hash."""

import asyncio
from pathlib import Path
from typing import Any

from . import bootstrap, cache, locks


def environment(name: str) -> Path:
    """Returns the prefix of a locked environment, installing it on first use."""
    lock = locks.read(name)

    def build(prefix: Path) -> None:
        conda_packages(name, lock, prefix)
        wheels(name, lock, prefix)

    return cache.entry(name, [lock.dumps()], build)


def conda_packages(name: str, lock: locks.Lock, prefix: Path, embedded: str | None = None) -> None:
    """Installs into `prefix`; files that name their prefix get `embedded` instead, if given."""
    rattler = bootstrap.rattler()
    megabytes = sum(package.size for package in lock.conda) >> 20
    cache.say(f"installing {name}: {len(lock.conda)} conda packages, {megabytes} MB")
    channel = rattler.Channel(bootstrap.conda_channel()).base_url.rstrip("/")

    def record(package: locks.CondaPackage) -> Any:
        description = rattler.PackageRecord(
            package.name,
            package.version,
            rattler.package.BuildString(package.build),
            build_number=0,
            subdir=package.subdir,
            noarch=package.noarch,
            sha256=bytes.fromhex(package.sha256),
            size=package.size,
        )
        url = f"{channel}/{package.subdir}/{package.file_name}"
        return rattler.RepoDataRecord(description, package.file_name, url, channel)

    class Progress(rattler.InstallerReporter):  # type: ignore[name-defined,misc]
        done = 0

        def on_link_complete(self, *_: object) -> None:
            self.done += 1
            if self.done % 10 == 0 or self.done == len(lock.conda):
                cache.say(f"installing {name}: {self.done} of {len(lock.conda)} packages")

    try:
        with cache.downloads("conda") as downloads:
            installation = rattler.install(
                [record(package) for package in lock.conda],
                prefix,
                cache_dir=downloads,
                execute_link_scripts=False,
                reporter=Progress(),
                alternative_target_prefix=embedded,
            )
            asyncio.run(installation)
    except Exception as error:
        raise cache.ProvisionError(
            f"installing {name} from {bootstrap.conda_channel()} failed: {error}\n"
            "Check the network and free space, or name a mirror in RANKWISE_CONDA_CHANNEL."
        ) from error


def wheels(name: str, lock: locks.Lock, prefix: Path) -> None:
    if not lock.pypi:
        return
    cache.say(f"installing {name}: {len(lock.pypi)} wheels")
    index = [f"--torch-backend={lock.torch_index}"] if lock.torch_index else []
    doing = f"installing the wheels of {name}"
    bootstrap.install_wheels(doing, lock.requirements, prefix / "bin/python", *index)
