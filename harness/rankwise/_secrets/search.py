"""Finds secrets in text: whole, in pieces, and after the name that gives them away."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankwise._secrets import known, rules
from rankwise._secrets.known import Secret

# At every _STEP-th character, we look up the next _GRAM characters in an index. That finds each
# piece of a secret that is _PIECE or more long, at a cost that does not grow with their number.
_GRAM, _STEP, _PIECE = 4, 3, 6
_LONG_PIECE = 12  # a shorter one counts only at a secret's start, or where text was clipped
# Most logs have none of these, and are spared the slow search below.
_HINT = re.compile(r"token(?!s|iz)|key|secret|pass(?!ed)|auth|credential|cookie|pwd|pat\b|://")
# As in `--api-key abc`, `token=abc`, `['--api-key', 'abc']` and `{"token": "abc"}`.
_NAMED = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})(=\\*["']?|\\*["'][,:] \\*["']|:? +["']?)"""
    r"""(?=((?:Bearer |Basic )?)([^\s"'\\&,;()\[\]<>{}]*))"""
)
_LABEL = re.compile(r"\[redacted[\w:]*\]")


class Span(NamedTuple):
    start: int
    end: int
    secret: Secret


class _Index:
    def __init__(self) -> None:
        self.grams: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self.long: dict[str, Secret] = {}  # by spelling
        self.short: dict[str, Secret] = {}  # those that count only after a secret's name
        self._taken = 0

    def update(self) -> None:
        for secret in known.everything()[self._taken :]:
            self._taken += 1
            least = _PIECE if rules.is_mixed(secret.value) else rules.SHORTEST
            for spelt in sorted(rules.spellings(secret.value) - self.long.keys()):
                if min(len(secret.value), len(spelt)) < least:
                    self.short.setdefault(spelt, secret)
                    continue
                self.long[spelt] = secret
                for at in range(len(spelt) - _GRAM + 1):
                    if (gram := spelt[at : at + _GRAM]).strip("- "):  # logs are full of those
                        self.grams[gram].append((spelt, at))


_index = _Index()


def anywhere(text: str) -> list[Span]:
    """The secrets in a message or a log, including pieces and those that only their name shows."""
    _index.update()
    return _merged(text, [*_pieces(text), *_by_context(text)])


def whole(text: str, is_code: bool) -> list[Span]:
    """The known secrets in a file that must still work. In code, an identifier is left alone."""
    _index.update()
    spans = []
    for spelt, secret in _index.long.items():
        is_name = is_code and spelt.isidentifier() and not rules.looks_random(spelt)
        for found in re.finditer(re.escape(spelt), text) if spelt in text else ():
            start, end = found.span()
            if _counts(text, start, end, spelt) and not (is_name and text[start - 1] not in "\"'"):
                spans.append(Span(start, end, secret))
    return _merged(text, spans)


def _pieces(text: str) -> Iterator[Span]:
    grams = _index.grams
    places = range(0, len(text) - _GRAM + 1, _STEP) if grams else ()
    ends: dict[tuple[str, int], int] = {}  # each match is followed once, from its first gram
    for at in [at for at in places if text[at : at + _GRAM] in grams]:
        for spelt, offset in grams[text[at : at + _GRAM]]:
            if ends.get((spelt, at - offset), 0) > at:
                continue
            start = at - _shared(text[max(0, at - offset) : at][::-1], spelt[:offset][::-1])
            end = at + _shared(text[at : at + len(spelt) - offset], spelt[offset:])
            if end - start >= _PIECE:
                ends[spelt, at - offset] = end
                if _counts(text, start, end, spelt):
                    yield Span(start, end, _index.long[spelt])


def _shared(one: str, other: str) -> int:
    """How many characters the two begin with alike."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _counts(text: str, start: int, end: int, spelt: str) -> bool:
    """Whether `text[start:end]`, which is `spelt` or a piece of it, is more than chance."""
    piece, before, after = text[start:end], text[max(0, start - 4) : start], text[end : end + 4]
    if piece == spelt:
        # The password "postgres" is not in "postgresql". Before it, "\n" may be an escape.
        is_inside = re.search(r"(?<!\\)\w\Z", before) or re.match(r"\w", after)
        return not (is_inside and len(piece) < 12 and not rules.looks_random(piece))
    if spelt.startswith(piece) and after.lstrip("\n").startswith(("...", "…")):
        return True
    if spelt.endswith(piece) and before.rstrip("\n").endswith(("...", "…")):
        return True
    return (len(piece) >= _LONG_PIECE or spelt.startswith(piece)) and rules.looks_random(piece)


def _by_context(text: str) -> Iterator[Span]:
    if not _HINT.search(text.lower()):
        return
    for found in rules.URL_PASSWORD.finditer(text):
        if not rules.is_placeholder(found[1]):
            yield Span(*found.span(1), _secret("URL_PASSWORD", found[1]))
    for found in _NAMED.finditer(text):
        name, separator, scheme, value = found.groups()
        if not rules.is_secret_name(name):
            continue
        start, is_option = found.end() + len(scheme), name.startswith("--")
        for spelt, secret in _index.short.items():
            end = start + len(spelt)
            if text.startswith(spelt, start) and not text[end : end + 1].isalnum():
                yield Span(start, end, secret)
        # Prose has "--api-key is required" and "bad token 'x'", and code has "token=self.token".
        is_pair = is_option or separator[0] == "=" or ":" in separator
        is_code = re.fullmatch(r"[A-Za-z_.]*[_.][A-Za-z_.]*", value)
        is_sure = is_option and separator[0] == "=" and not rules.is_ordinary(value)
        if is_sure or (is_pair and not is_code and rules.is_credential(name, value)):
            yield Span(start, start + len(value), _secret(rules.as_variable(name), value))


def _secret(name: str, value: str) -> Secret:
    return _index.long.get(value) or _index.short.get(value) or Secret(name, value)


def _merged(text: str, spans: Iterable[Span]) -> list[Span]:
    """Sorts the spans and joins overlaps. Labels are left alone, so cutting twice is harmless."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    labels = _LABEL.finditer(text) if merged else ()
    labelled = {at for found in labels for at in range(*found.span())}
    return [span for span in merged if not {span.start, span.end - 1} <= labelled]
