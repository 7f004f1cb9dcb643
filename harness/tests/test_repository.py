"""What this repository says about itself."""

from pathlib import Path

import pytest

from rankwise._provision import locks

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.docs
def test_the_manual_names_the_locked_versions():
    rows = (CHECKOUT / "docs/existing-tests.md").read_text()
    for name in ("cpu-oldest", "cpu", "cpu-newest"):
        versions = {package.name: package.version for package in locks.read(name).conda}
        python = versions["python"].rpartition(".")[0]
        assert f"| `{name}` | {versions['pytorch']} | {python} |" in rows
