"""How a rerun differs from the original: in its conditions, and in how it ends."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise import _origin, _secrets
from rankwise._bundles import privacy, rerun
from rankwise._bundles.replay import inside
from rankwise._diagnosis.signature import signature
from rankwise._formats.archive import Bundle
from rankwise._formats.run_record import RunRecord
from rankwise._formats.schema import Failure, Manifest, Result, StoredCause, hardware_name

_MOST_FILES = 20
_SAME, _OTHER = "The same failure came back.", "The test failed in another way."


def differences(
    bundle: Bundle, hardware: str, simulated: bool, facts: Mapping[str, str], tree: Path | None
) -> Iterator[str]:
    manifest = bundle.manifest
    was, now = (
        hardware_name(manifest.hardware, manifest.simulated),
        hardware_name(hardware, simulated),
    )
    if was != now:
        yield f"hardware: was {was}, is {now}"
    for name in facts:
        if (was := manifest.machine.get(name, "absent")) != facts[name]:
            yield f"{name}: was {was}, is {facts[name]}"
    for name in manifest.machine.keys() - facts.keys() - {"devices"}:
        yield f"{name}: was {manifest.machine[name]}, is absent"
    for name, value in manifest.environment.items():
        if not privacy.is_portable(name, value) and os.environ.get(name) != value:
            yield f"{name}: was {value}, is {os.environ.get(name, 'unset')}"
    if tree is None:
        files = [f"{name}: not in the bundle, as {why}" for name, why in manifest.omitted.items()]
    else:
        if (commit := _origin.commit(str(tree))) != manifest.commit:
            yield f"commit: was {manifest.commit or 'unknown'}, is {commit or 'unknown'}"
        files = list(_edits(bundle, tree))
    yield from files[:_MOST_FILES]
    if len(files) > _MOST_FILES:
        yield f"and {len(files) - _MOST_FILES} more files"


def _edits(bundle: Bundle, tree: Path) -> Iterator[str]:
    bazel = bundle.manifest.bazel
    for name, file in bundle.files.items():
        shown = os.path.relpath(name, bundle.manifest.layout.root)
        path = rerun.counterpart(bundle, tree, name)
        if bazel and shown.startswith(("../", "external/")):
            continue
        if not path.is_file():
            instead = "; the bundle's copy is used" if bazel else ""
            yield f"{shown}: not in the working tree{instead}"
        elif path.read_bytes() != file.data:
            yield f"{shown}: changed"


@dataclass(frozen=True)
class Conclusion:
    exit_code: int
    verdict: str
    details: tuple[str, ...] = ()  # the lines beneath it
    is_same_failure: bool = False


def conclude(manifest: Manifest, original: Failure, log: RunRecord) -> Conclusion:
    name = inside(manifest.test)

    def is_ours(result: Result) -> bool:
        own = inside(result.test)
        # The test runs last. Where its id holds a secret, the rerun may label it another way.
        is_last = result.test in log.selected[-1:] and _unlabelled(own) != own
        return not name or own == name or own.startswith(f"{name}::") or is_last

    ours = [result for result in log.results if is_ours(result)]
    was = original.causes[0]
    for result in reversed(ours):
        if result.outcome == "failed" and result.failure:
            causes = result.failure.causes
            same = next((cause for cause in causes if _recurs(was, cause)), None)
            return _failed(same is not None, was, (same or causes[0]).summary)
    if log.exit_code is None:
        return _failed(
            was.facts.kind == "runner", was, "the test process died before pytest finished"
        )
    for result in log.results:
        if result.outcome == "failed" and result.failure:
            verdict = f"The failure did not come back, but {result.test} failed before it."
            return Conclusion(1, verdict, _both(was, result.failure.causes[0].summary))
    if log.exit_code == 0 and any(result.outcome == "passed" for result in ours):
        ran = {_unlabelled(inside(test)) for test in log.selected}
        gone = {test for test in manifest.before if _unlabelled(inside(test)) not in ran}
        note = f" {len(gone)} of the tests before it no longer exist." if gone else ""
        where = " on simulated devices" if log.header.simulated else ""
        return Conclusion(0, f"The failure did not come back: the test passed{where}.{note}")
    if ours and ours[-1].outcome == "xfailed":
        return Conclusion(1, f"The test failed, as it is now expected to: {ours[-1].reason}")
    if ours and ours[-1].outcome == "skipped":
        return Conclusion(2, f"Nothing was learnt: the test was skipped ({ours[-1].reason}).")
    why = "there is no such test" if log.exit_code == 5 else f"pytest exited with {log.exit_code}"
    return Conclusion(2, f"Nothing was learnt about {manifest.test}: {why}.")


def _failed(is_same: bool, was: StoredCause, now: str) -> Conclusion:
    return Conclusion(1, _SAME if is_same else _OTHER, _both(was, now), is_same)


def _recurs(was: StoredCause, now: StoredCause) -> bool:
    def redact(text: str) -> str:
        return _unlabelled(_secrets.cut(text))

    return signature(was.facts, redact).recurs_as(signature(now.facts, redact))


def _unlabelled(text: str) -> str:
    return _secrets.LABEL.sub(_secrets.MARK, text)


def without_secrets(conclusion: Conclusion, lacking: Sequence[str], edited: bool) -> Conclusion:
    """If the same sources end another way when a secret is lacking, that may be the only reason."""
    if conclusion.is_same_failure or not lacking:
        return conclusion
    cure = f"The bundle holds no secrets. Set {', '.join(lacking)}, and run this again."
    if conclusion.exit_code == 0 and not edited:
        return Conclusion(2, "Nothing was learnt: the test passed, but lacked a secret.", (cure,))
    return Conclusion(conclusion.exit_code, conclusion.verdict, (*conclusion.details, cure))


def _both(was: StoredCause, now: str) -> tuple[str, str]:
    return f"  was: {was.summary}", f"  now: {now}"
