"""`rankwise quarantine`: check, import into, and rerun the list of disabled tests."""

import argparse
import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any

from rankwise import _settings
from rankwise._cli import _runs, hunt
from rankwise._diagnosis.text import printable
from rankwise._flakes import quarantine
from rankwise._flakes.quarantine import FILE_NAME, QuarantineEntry
from rankwise._settings import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    check = actions.add_parser(
        "check", help="list the entries; fail if any is expired or unmatched"
    )
    check.add_argument(
        "tests", nargs="*", metavar="TEST", help="all the tests: as for pytest, or Bazel labels"
    )
    rerun = actions.add_parser("rerun", help="hunt in the quarantined tests; say which can return")
    hunt.add_arguments(rerun, tests="*")
    add = actions.add_parser("import", help="add the entries of PyTorch's disabled-tests JSON")
    add.add_argument("json", type=Path, metavar="JSON")
    add.add_argument("--expires", metavar="YYYY-MM-DD", help="expiry of the new entries")
    for action in (check, rerun, add):
        action.add_argument("--file", help=f"the quarantine file (default: {FILE_NAME})")
    parser.set_defaults(passed_on=[])


def run(options: argparse.Namespace) -> int:
    if options.action == "import":
        try:
            expires = quarantine.date(options.expires or "")
        except ValueError as error:
            raise UsageError(f"--expires: {error}") from None
        file = options.file or _settings.current().quarantine or FILE_NAME
        return _import(options.json, Path(file), expires)
    given = [f"--rankwise-quarantine={options.file}"] if options.file else []
    if options.action == "rerun":
        return hunt.run(options, "--rankwise-quarantined=only", *given)
    if labels := hunt.labels_among(options.tests):
        return _check_targets(labels, given, options.passed_on)
    check = _Check()
    arguments = ["-q", "--rankwise-quarantined=skip", *given, *options.passed_on, *options.tests]
    _runs.pytest(arguments, check)
    return check.exit_code


def _say(text: str) -> None:
    print(printable(text))


class _Check:
    """A pytest plugin that runs nothing, and reads out what the collection showed."""

    exit_code = 2

    def pytest_sessionstart(self, session: Any) -> None:
        from rankwise._plugin.flakes.setup import QUARANTINE

        self._quarantine = session.config.stash[QUARANTINE]
        self._quarantine.sees_everything = True

    def pytest_runtestloop(self, session: Any) -> bool | None:
        if session.testsfailed:
            return None
        if not self._quarantine.files:
            print(f"rankwise quarantine: found no {FILE_NAME}; create one, or name it with --file")
            return True
        for entry in self._quarantine.entries:
            _say(f"{entry.name}: {entry.why}")
        self.exit_code = int(bool(self._quarantine.flags))
        return True


def _check_targets(labels: list[str], for_pytest: list[str], for_bazel: list[str]) -> int:
    """An entry is unmatched if none of the targets that read its file has such a test."""
    from rankwise._plugin.flakes.quarantine_check import FINDINGS_FILE

    flags = [f"--test_arg={each}" for each in ("--rankwise-check-quarantine", *for_pytest)]
    flags += ["--test_lang_filters=distributed", "--test_sharding_strategy=disabled"]
    flags += ["--runs_per_test=1", "--test_summary=terse", "--test_output=errors"]
    code, folders = _runs.bazel_test(labels, [*flags, *for_bazel])
    findings = [
        json.loads(content)
        for logs in folders.values()
        for _, content in _runs.outputs_in(logs, FINDINGS_FILE)
    ]
    if code or len(findings) != len(folders):
        raise UsageError("not every target could list its tests; see above")
    if not any(found["has_file"] for found in findings):
        raise UsageError(f"no target has a {FILE_NAME}; list it in the suites' `data`")
    seen = [entry for found in findings for entry in found["entries"]]
    matched = {entry["place"] for entry in seen if entry["matched"]}
    notices = []
    for place, entry in {entry["place"]: entry for entry in seen}.items():
        _say(f"{entry['name']}: {entry['why']}")
        if entry["expires"] and entry["expires"] < str(datetime.date.today()):
            notices.append(quarantine.expiry_notice(place, entry["name"], entry["expires"]))
        if place not in matched:
            notices.append(quarantine.mismatch_notice(place, entry["name"]))
    for notice in notices:
        _say(notice)
    return int(bool(notices))


def _key(entry: QuarantineEntry) -> tuple[str, frozenset[str]]:
    return entry.name, frozenset(entry.hardware)


def _import(source: Path, file: Path, expires: datetime.date | None) -> int:
    found = list(quarantine.from_pytorch(source))
    known = set(map(_key, quarantine.read(file))) if file.exists() else set()
    blocks, left_out = [], [reason for reason in found if isinstance(reason, str)]
    for entry in found:
        if isinstance(entry, QuarantineEntry) and _key(entry) not in known:
            known.add(_key(entry))
            blocks.append(str(dataclasses.replace(entry, expires=expires)))
    if blocks:
        quarantine.append(file, blocks)
    for reason in left_out:
        _say(f"left out: {reason}")
    present = len(found) - len(blocks) - len(left_out)
    _say(f"{file}: {len(blocks)} added, {present} already there, {len(left_out)} left out")
    return 0
