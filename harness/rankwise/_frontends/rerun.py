"""The parts of a `Rerun:` line that bring back a failure's conditions."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankwise import _secrets, _settings
from rankwise._supervisor import environment
from rankwise._supervisor.plan import Outcome


def is_beside_python(program: str) -> bool:
    """Whether a shell would take `program` from this environment, and so with this torch."""
    found = shutil.which(program)
    return found is not None and os.path.dirname(found) == os.path.dirname(sys.executable)


def python() -> str:
    name = os.path.basename(sys.executable)
    return name if is_beside_python(name) else sys.executable


def settings(outcome: Outcome) -> dict[str, str]:
    """The settings that are not defaults, without hash seeds that follow from the seed."""
    used = outcome.settings
    derived = environment.derived_hash_seeds(used, len(used.hash_seeds or ()))
    if used.hash_seeds == derived:
        used = replace(used, hash_seeds=None)
    return _settings.for_rerun(used)


def command(words: Sequence[str], variables: Mapping[str, str], path: Sequence[str] = ()) -> str:
    """`path` goes on PYTHONPATH, before any entry of it that chose the torch."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = [*path, *(each for each in entries if each and os.path.isdir(f"{each}/torch"))]
    if path:
        variables = {"PYTHONPATH": os.pathsep.join(path), **variables}
    assignments = [f"{name}={_quoted(_secrets.label(text))}" for name, text in variables.items()]
    labelled = map(_selecting, words, _secrets.label_words(words))
    return " ".join([*assignments, *map(_quoted, labelled)])


def _selecting(word: str, labelled: str) -> str:
    """A test's id goes without its parameters if no variable can spell them."""
    if ".py::" not in word:
        return labelled
    labelled = _secrets.label_id(word)
    has_digest = any(digest for _, digest in _secrets.LABEL.findall(labelled))
    return (
        labelled.partition("[")[0] if has_digest or _secrets.restore(labelled) != word else labelled
    )


def _quoted(word: str) -> str:
    """For a shell, which takes each secret from its variable, or says that it is not set."""
    parts, at = [], 0
    for found in _secrets.LABEL.finditer(word):
        parts += [shlex.quote(word[at : found.start()]), f'"${{{found[1]}:?}}"']
        at = found.end()
    return "".join(part for part in [*parts, shlex.quote(word[at:])] if part != "''") or "''"


def with_variables(words: Sequence[str], outcome: Outcome, path: Sequence[str] = ()) -> str:
    return command(words, _settings.as_variables(settings(outcome)), path)
