"""Keeps secrets out of the files that rankwise writes.

`rules` says what is a secret, `known` remembers those that this process has met, and `search`
finds them in text. Whoever writes a file passes its content through a function of this module.

In a message, a secret becomes `[redacted]`. In what a rerun needs (an id, an option, a source) it
becomes a label, `[redacted:HF_TOKEN]`, which names the variable that can supply it again. Labels
also keep two ids apart that differ only in a secret.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rankwise._secrets import known, rules, search

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

MARK = "[redacted]"
LABEL = re.compile(r"\[redacted:(\w+)(?::([0-9a-f]+))?\]")
_IDS = {"test", "before", "started", "selected", "deselected"}
# These fields hold our own words, which readers rely on. They stay even if a password equals one.
_STRUCTURE = {"format", "outcome", "phase", "kind", "hardware", "created", "type", "timestamp"}


def _replaced(text: str, spans: Sequence[search.Span], labels: bool) -> str:
    parts, at = [], 0
    for start, end, secret in spans:
        parts += [text[at:start], secret.label(text[start:end]) if labels else MARK]
        at = end
    return "".join([*parts, text[at:]])


def cut(text: str) -> str:
    """Returns a message or a log with MARK in place of each secret."""
    return _replaced(text, search.anywhere(text), labels=False)


def label(text: str) -> str:
    """Returns a setting or an argument with a label in place of each secret."""
    return _replaced(text, search.anywhere(text), labels=True)


def label_id(test: str) -> str:
    """Labels the secrets in a test's id.

    Before the parameters, only a random-looking secret counts. A password such as "postgres" may
    also be a folder's name, and must not rename the tests in it.
    """
    spans, parameters = search.anywhere(test), len(test.partition("[")[0])
    kept = [s for s in spans if s.start >= parameters or rules.looks_random(test[s.start : s.end])]
    return _replaced(test, kept, labels=True)


def label_words(words: Sequence[str]) -> list[str]:
    """Labels a command line. A short secret is recognised only by the option before it."""
    return [
        label(f"{before} {word}").removeprefix(f"{before} ")
        if re.fullmatch(r"--?[\w.-]+", before) and label(before) == before
        else label(word)
        for before, word in zip(["", *words], words, strict=False)
    ]


def label_file(name: str, data: bytes) -> bytes | None:
    """Labels a file's content. None for a binary file with a secret, which a label would damage."""
    text = os.fsdecode(data)
    spans = search.whole(text, is_code=name.endswith(".py"))
    if spans and b"\0" in data:
        return None
    return os.fsencode(_replaced(text, spans, labels=True)) if spans else data


def _is_secret_property(pair: Mapping[str, str]) -> bool:
    return rules.is_credential(pair.get("name", ""), pair.get("value", ""))


def cut_data(data: Any, field: str = "") -> Any:
    """Cuts secrets from data that is about to become JSON. Cutting the JSON could break it."""
    if isinstance(data, str) and data and field not in _STRUCTURE:
        return label_id(data) if field in _IDS else cut(data)
    if field == "user_properties" and isinstance(data, dict) and _is_secret_property(data):
        data = data | {"value": MARK}
    if isinstance(data, dict):
        return {key: cut_data(value, key) for key, value in data.items()}
    return [cut_data(each, field) for each in data] if isinstance(data, list | tuple) else data


def cut_junit(root: "Element") -> bool:
    """Changes the tree in place, and says whether it held a secret."""
    changed = False
    for element in root.iter():
        before = element.text, dict(element.attrib)
        element.text = element.text and cut(element.text)
        for name, value in element.items():
            if element.tag == "testcase" and name in ("name", "classname", "file"):
                element.set(name, label_id(value))
            elif name not in _STRUCTURE and not (name == "name" and value.startswith("rankwise_")):
                element.set(name, cut(value))
        if element.tag == "property" and _is_secret_property(element.attrib):
            element.set("value", MARK)
        changed |= before != (element.text, element.attrib)
    return changed


def restore(text: str, escape: Callable[[str], str] = str) -> str:
    """Put back each secret that this process can supply. The labels of the others stay."""

    def value(found: re.Match[str]) -> str:
        secret = known.supply(found[1], found[2])
        # A digest is of the text as it stood, which was escaped already.
        return found[0] if secret is None else secret if found[2] else escape(secret)

    return LABEL.sub(value, text)


def variables_in(text: str) -> Iterator[str]:
    """Names the variable that a user must set for each label in the text."""
    for name, digest in LABEL.findall(text):
        yield f"{name} (to the value that it had)" if digest else name
