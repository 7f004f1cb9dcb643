"""The quarantine file: what it says, and which tests an entry means."""

import codecs
import datetime
import difflib
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rankwise import _hardware, _secrets
from rankwise._hardware.builtin.platforms import PYTORCH_PLATFORMS
from rankwise._settings import UsageError

FILE_NAME = "rankwise-quarantine.txt"
VERSION = 1

_FIELDS = ("reason", "link", "hardware", "expires", "rate")
_FIELD = re.compile(r"([A-Za-z]+)\s*(?::(?!:)|=)\s*(.*)")
_TITLE = re.compile(r"(?:DISABLED\s+)?(\S+?)\s*\(\s*([\w.]+)\s*\)(?:\s+#.*)?", re.IGNORECASE)
_NODE_ID = re.compile(r"([^:#]+?\.py)((?:\s*::\s*[^\s:\[#]+)*)(\[.*?\])?(?:\s+#.*)?")
_DATE = re.compile(r"(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
_DTYPE = r"b?float\d+|u?int\d+|complex\d+|bool"
_UNDECODED = "\ufffd"  # what `_decode` puts in place of a byte that is not text
_NOT_UTF8 = "this line has bytes that are not UTF-8; save the file as UTF-8 text"


@dataclass(frozen=True)
class QuarantineEntry:
    """Either `path` and `inside` make a pytest id, or `cls` and `method` make a PyTorch title."""

    file: Path
    line: int
    path: str = ""
    inside: str = ""  # such as "::Class::method[1]"
    cls: str = ""
    method: str = ""
    reason: str = ""
    link: str = ""
    hardware: tuple[str, ...] = ()  # none means all
    expires: datetime.date | None = None
    rate: float | None = None  # the share of its runs that failed

    @property
    def name(self) -> str:
        return self.path + self.inside or f"DISABLED {self.method} (__main__.{self.cls})"

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires < datetime.date.today()

    @property
    def why(self) -> str:
        until = self.expires and f"{'EXPIRED on' if self.expired else 'until'} {self.expires}"
        only = self.hardware and f"on {', '.join(self.hardware)}"
        return "; ".join(part for part in (self.reason, self.link, only, until) if part)

    def means(self, inside: str) -> bool:
        """Whether this is the test whose id ends in `inside`, given that the file is right."""
        if _secrets.LABEL.search(self.inside):  # as a report proposes it
            return _secrets.label_id(inside) == self.inside
        if self.path:
            return inside == self.inside or inside.startswith(
                (f"{self.inside}::", f"{self.inside}[")
            )
        plain, bracket, parameters = inside.partition("[")
        *owners, method = plain.split("::")
        if not (owners and owners[-1].startswith(self.cls)):
            return False
        # PyTorch's device-generic tests add a device type and a dtype to the name in a title.
        devices = "|".join(kind.device_type for kind in _hardware.kinds())
        pattern = rf"{re.escape(self.method)}(_({devices}))?(_({_DTYPE}))?"
        return self.method == method + bracket + parameters or bool(re.fullmatch(pattern, method))

    def __str__(self) -> str:
        rate = self.rate and f"{100 * self.rate:.3g}%"
        values = (self.reason, self.link, ", ".join(self.hardware), self.expires, rate)
        fields = [
            f"    {name}: {value}" for name, value in zip(_FIELDS, values, strict=True) if value
        ]
        return "\n".join([self.name, *fields])


def expiry_notice(place: str, name: str, expires: object) -> str:
    cure = "rerun it, then remove the entry or give it a new date"
    return f"EXPIRED {place}: {name} was due on {expires}; {cure}"


def mismatch_notice(place: str, name: str) -> str:
    return f"UNMATCHED {place}: no test is named {name}; correct or remove the entry"


def _decode(data: bytes) -> str:
    """UTF-8, UTF-16 as PowerShell writes it, or UTF-32, with or without a byte-order mark.

    A stray byte, such as a Latin-1 letter, is replaced so that a comment or a reason may hold it.
    """
    return data.decode(json.detect_encoding(data), errors="replace")


def _text(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    text = _decode(data)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{file}:{line}: this holds a NUL byte; save the file as UTF-8 text")
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE))


def _named(file: Path, line: int, text: str) -> QuarantineEntry | None:
    if match := _TITLE.fullmatch(text):
        method, owners = match[1], match[2].split(".")
        # Since Python 3.11, unittest names the method in the brackets too.
        cls = owners[-2] if owners[1:] and owners[-1] == method else owners[-1]
        return QuarantineEntry(file, line, cls=cls, method=method)
    # Words that merely end in a file's name are more likely a reason that ran over its line.
    if (match := _NODE_ID.fullmatch(text)) and (match[2] or " " not in match[1]):
        inside = "".join(match[2].split()) + (match[3] or "")
        return QuarantineEntry(file, line, match[1].replace("\\", "/").removeprefix("./"), inside)
    return None


def _value(name: str, text: str) -> Any:
    if name == "reason":
        return " ".join(text.split())
    text = re.sub(r"(^|\s+)#(\s.*)?$" if name == "link" else r"\s*#.*", "", text).strip("\"'")
    if name == "hardware":
        kinds = re.findall(r"[^\s,;\[\]\"']+", text.lower())
        known = _hardware.names()
        if unknown := [kind for kind in kinds if kind not in (*known, "all")]:
            raise ValueError(f"unknown hardware {unknown[0]!r}; use {', '.join(known)} or all")
        return () if "all" in kinds else tuple(dict.fromkeys(kinds))
    if name == "rate":
        found = re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*%", text)
        if not (found and 0 < (percent := float(found[1].replace(",", "."))) <= 100):
            raise ValueError(f"{text!r} is not a share of runs that failed, such as 2.5%")
        return percent / 100
    return date(text) if name == "expires" else text


def date(text: str) -> datetime.date | None:
    if text.lower() in ("", "never"):
        return None
    try:
        if match := _DATE.fullmatch(text):
            return datetime.date(*map(int, match.groups()))
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a date written as YYYY-MM-DD")


def _take(
    entries: list[QuarantineEntry], given: set[str], file: Path, line: int, text: str
) -> None:
    field = _FIELD.fullmatch(text)
    if field is None:
        if (entry := _named(file, line, text)) is None or _UNDECODED in entry.name:
            raise ValueError(
                f"{text[:100]!r} is not a pytest id (FILE.py::Class::test), a title "
                "(DISABLED test (__main__.Class)) or a field (reason: ...)"
            )
        entries.append(entry)
        given.clear()
        return
    name = field[1].lower()
    if name == "version":
        if (version := _value(name, field[2])) != str(VERSION):
            raise ValueError(f"this is version {version}, and this rankwise reads {VERSION}")
    elif name not in _FIELDS:
        close = difflib.get_close_matches(name, _FIELDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(_FIELDS)}"
        raise ValueError(f"unknown field {field[1]!r}; {hint}")
    elif not entries:
        raise ValueError(f"{name} comes before any test; put the test's id on a line above it")
    elif name in given:
        raise ValueError(f"a second {name} for the test on line {entries[-1].line}; keep one")
    else:
        given.add(name)
        entries[-1] = replace(entries[-1], **{name: _value(name, field[2])})


def read(file: Path) -> list[QuarantineEntry]:
    entries: list[QuarantineEntry] = []
    given: set[str] = set()
    # Not splitlines(), which also breaks at characters that an editor does not count.
    for line, text in enumerate(re.split(r"\r*\n|\r", _text(file)), 1):
        if (text := text.strip()) and not text.startswith("#"):
            try:
                _take(entries, given, file, line, text)
            except ValueError as error:
                problem = _NOT_UTF8 if _UNDECODED in text else error
                raise UsageError(f"{file}:{line}: {problem}") from None
    for entry in entries:
        if not (entry.reason or entry.link):
            raise UsageError(f"{file}:{entry.line}: say why, with `reason: ...` on the next line")
    return entries


def append(file: Path, blocks: list[str]) -> None:
    """Add to the file, in its own encoding and line endings, leaving what it has untouched."""
    try:
        with file.open("a+b") as stream:
            stream.seek(0)
            data = stream.read()
            old, encoding = _decode(data), json.detect_encoding(data).removesuffix("-sig")
            if encoding in ("utf-16", "utf-32"):  # these would write a second byte-order mark
                encoding += "-le" if data.startswith(codecs.BOM_LE) else "-be"
            if not old:
                start = f"version: {VERSION}\n"
            else:
                start = "" if old.endswith(("\n", "\r")) else "\n"
            text = start + "".join(f"\n{block}\n" for block in blocks)
            newline = next((end for end in ("\r\n", "\n", "\r") if end in old), "\n")
            text = text.replace("\n", newline)
            stream.write(text.encode(encoding, errors="replace"))
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None


def from_pytorch(file: Path) -> Iterator[QuarantineEntry | str]:
    """The entries of PyTorch's disabled-tests JSON and, as text, why any is left out."""
    shape = '{"test_x (__main__.Class)": ["issue link", ["platform", ...]], ...}'
    try:
        tests = json.loads(_text(file))
    except json.JSONDecodeError as error:
        raise UsageError(f"{file}:{error.lineno}: {error.msg}; expected {shape}") from None
    if not isinstance(tests, dict):
        raise UsageError(f"{file} is not PyTorch's list of disabled tests: expected {shape}")
    for title, value in tests.items():
        match value:
            case [*_, str(link), list(platforms)]:  # some versions start with the number
                names = [" ".join(str(platform).lower().split()) for platform in platforms]
            case _:
                raise UsageError(
                    f"{file}: {title!r} has {json.dumps(value)[:100]}; expected {shape}"
                )
        names = [name for name in names if name in PYTORCH_PLATFORMS]
        hardware = () if "linux" in names else tuple(k for k in _hardware.names() if k in names)
        entry = _named(file, 0, " ".join(title.split()))
        if entry is None:
            yield f"{title!r} is not a test's title"
        elif names and not hardware and "linux" not in names:
            yield f"{entry.name} is disabled only on {', '.join(names)}"
        else:
            link = " ".join(link.split())
            yield replace(entry, reason="disabled in PyTorch", link=link, hardware=hardware)
