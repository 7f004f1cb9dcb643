"""Puts a failure's bundle together."""

import math
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise import _origin, _secrets, _settings
from rankwise._bundles import machine, privacy, sources
from rankwise._formats import archive, schema
from rankwise._formats.schema import Failure, Manifest, StoredCause, Target

if TYPE_CHECKING:
    from rankwise._bundles.evidence import Evidence

_MOST_TEXT = 256 << 10
# pytest's own options that change what a test does.
_OPTIONS = {
    *("-p", "-o", "--override-ini", "-W", "--pythonwarnings", "--import-mode", "--assert"),
    *("--runxfail", "--noconftest"),
}


@dataclass(frozen=True)
class Invocation:
    """How the failing run was started."""

    root: Path
    environment: Mapping[str, str]
    arguments: Sequence[str]
    paths: Collection[str] = ()  # those of `arguments` that name tests
    started: float = math.inf

    @property
    def target(self) -> Target | None:
        """None unless this is a `distributed_suite`, as opposed to a pytest that it started."""
        get = self.environment.get
        workspace = Path(get("RUNFILES_DIR", ""), get("TEST_WORKSPACE", ""))
        if (
            digest := get("RANKWISE_RUNTIME_DIGEST")
        ) and workspace.resolve() == self.root.resolve():
            return Target(get("TEST_TARGET", ""), digest)
        return None


def clipped(text: str) -> str:
    return text if len(text) <= _MOST_TEXT else f"{text[:_MOST_TEXT]}\n... the rest is cut"


def failure_of(cause: StoredCause, text: str, evidence: "Evidence | None") -> Failure:
    """`cause` stands in where the ranks did not fail, or there were none."""
    causes = (evidence.causes if evidence else ()) or (cause,)
    return Failure(
        tuple(cause.clipped(clipped) for cause in causes[:100]),
        clipped(text),
        evidence.seconds if evidence else 0.0,
        evidence.lanes if evidence else (),
    )


def bundle_of(
    run: Invocation,
    test: str,
    file: Path,
    failure: Failure,
    evidence: "Evidence | None" = None,
    usage: sources.Usage | None = None,
    schedule: str | None = None,
) -> archive.Bundle:
    """`usage` is needed outside Bazel, where nothing declares the test's files."""
    settings = evidence.settings if evidence else _settings.current()
    hardware = evidence.device if evidence else settings.device
    before = evidence.before if evidence else ()
    folder: str | None = str(file.resolve().parent)
    if usage is None:
        package, _, name = run.environment.get("TEST_TARGET", "").rpartition("//")[2].partition(":")
        selection = sources.of_runfiles(run.root, file, run.root / package / name, run.started)
        folder = _origin.checkout_of(file)
    else:
        earlier = {run.root / name for name in schema.other_files([*before, test])}
        selection = sources.of_usage(replace(usage, test_files={*usage.test_files} - earlier), file)
    # A failure at the ranks' exit is reported on the last test that they ran.
    before = before[:-1] if evidence and evidence.at_exit and before[-1:] == (test,) else before
    options = [(option, tuple(_secrets.label_words(option))) for option in _options(run, selection)]
    manifest = Manifest(
        test,
        schema.now(),
        hardware,
        selection.layout,
        world_size=evidence.size if evidence else None,
        before=before,
        settings=_settings.for_bundle(settings),
        schedule=schedule,
        arguments=tuple(word for option, stored in options if option == stored for word in option),
        secret_options=tuple(stored for option, stored in options if option != stored),
        environment=privacy.allowed(run.environment),
        machine=machine.facts(hardware, settings.simulate),
        bazel=run.target,
        omitted=dict(list(selection.omitted.items())[:1000]),
        simulated=settings.simulate,
    )
    manifest = schema.with_origin(manifest, _origin.here(folder))
    runtime = (sources.locks(hardware), sources.built()) if run.target else ()
    return archive.Bundle(manifest, failure, selection.files, *runtime)


def _options(run: Invocation, selection: sources.Selection) -> Iterator[tuple[str, ...]]:
    """The options that shape the test: a few of pytest's, and those that its own code defines."""
    words = [word for word in run.arguments if word not in run.paths]
    for index, word in enumerate(words):
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        defined = word.startswith("--") and any(selection.mentions(q + name + q) for q in "\"'")
        if name in _OPTIONS or (defined and not name.startswith("--rankwise-")):
            option = [word]
            for value in words[index + 1 :] if word == name else ():
                if value.startswith("-") and not value[1:2].isdigit():
                    break
                option.append(value)
            if option != ["-p", "rankwise._plugin"]:
                yield tuple(option)


def bundle_crash(
    folder: str, test: str, cause: StoredCause, arguments: Sequence[str]
) -> str | None:
    """For the Bazel runner, when pytest died in `test`. The report must not depend on success."""
    try:
        run = Invocation(Path.cwd(), dict(os.environ), arguments)
        if run.target is None:
            return None
        failure = failure_of(cause, f"{cause.summary}\n{cause.detail}", None)
        bundle = bundle_of(run, test, run.root / test.partition("::")[0], failure)
        return str(archive.write(bundle, Path(folder)))
    except Exception as error:
        print(_secrets.cut(f"rankwise: no bundle for {test}: {error}"), file=sys.stderr)
        return None
