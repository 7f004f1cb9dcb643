"""A Bazel target's part in `rankwise quarantine check`. It collects the tests, and runs none."""

import json
import os
from pathlib import Path

import pytest

from rankwise._flakes.quarantine import QuarantineEntry
from rankwise._plugin.flakes.quarantine import Quarantine

FINDINGS_FILE = "quarantine-check.json"


class TargetCheck:
    """A target sees only its own tests, so it writes down its matches for the command to add up."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine = quarantine

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        config.hook.pytest_deselected(items=list(items))
        items.clear()

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:
            return None

        def describe(entry: QuarantineEntry) -> dict[str, object]:
            return {
                "place": self._quarantine.place(entry),
                "name": entry.name,
                "why": entry.why,
                "expires": entry.expires and str(entry.expires),
                "matched": entry in self._quarantine.matched,
            }

        found = {
            "has_file": bool(self._quarantine.files),
            "entries": list(map(describe, self._quarantine.entries)),
        }
        Path(os.environ["TEST_UNDECLARED_OUTPUTS_DIR"], FINDINGS_FILE).write_text(json.dumps(found))
        return True
