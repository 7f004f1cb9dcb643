"""Which names and values are secrets, and the ways in which one may be spelt in a file."""

import base64
import functools
import html
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote, quote_plus, unquote

SHORTEST = 8  # cutting out "1" or "true" everywhere would ruin the logs
_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|PRIVATE|(TOKEN|KEY|AUTH)(_|$)|(API|ACCESS)_(KEYS|TOKENS)"
    r"|(^|_)(PASS|SSHPASS|PAT|COOKIE|AUTHORIZATION)(_|$)|_PWD$"
)
# Names that only speak about a secret, or that mean a tokenizer's token or a table's key.
_ORDINARY_NAME = re.compile(
    r"_(PATH|FILE|DIR|SOCK|NAME|TYPE|MODE|METHOD|LEN|LENGTH|SIZE|COUNT|LIMIT|BUDGET|IP|HOST)$"
    r"|(^|_)(PAD|EOS|BOS|UNK|MASK|SEP|CLS|STOP|START|END|SPECIAL|IMAGE|MAX|MIN|NUM|PER)_TOKEN"
    r"|(^|_)(SORT|CACHE|PUBLIC|GIT_CONFIG|TEXT|LABEL|INPUT|OUTPUT|METRIC|STATE_DICT)_KEY"
    r"|(^|_)(MON|HOT|TUR|P)KEY(_|$)"
)
# In an option or a field, these words name no secret if another follows, as in --token-selection.
_COMPOUND = re.compile(r"(TOKEN|KEY|AUTH|PASS|PRIVATE)_(?!ID$|VALUE$|\d+$)")
_ORDINARY_VALUE = re.compile(
    r"true|false|yes|no|on|off|none|null|auto|default|(en|dis)abled|required|optional|[\d.]{0,7}"
    r"|basic|bearer|oauth2?|[~.]*/[\w./-]*\.\w{1,5}",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\$(\{?[A-Z_]+\}?)?|\{[\w.]*\}|%s|<[^>]*>|\*+|.*\[redacted.*")
# A lone name before the @ is a token only if it is long: ssh://git@host holds none.
URL_PASSWORD = re.compile(r"""://(?:[^/@\s:"']*:|(?=[^/@\s:]{16,}@))([^/\s"]+)@(?!sha256:)""")
_ASSIGNMENT = re.compile(r"(?:^|(?<=[\s=?&,;]))\+*(-{0,2}[\w.-]+)=(?=([^&]*))")

_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'"{text}')[2:-1],  # as inside a string that has both kinds of quote
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: as_in_id(text),
    lambda text: text.replace("'", "'\"'\"'"),  # by shlex
    lambda text: html.escape(text),
    lambda text: html.escape(text, quote=False),
    lambda text: quote(os.fsencode(text)),
    lambda text: quote(os.fsencode(text), safe=""),
    lambda text: quote_plus(os.fsencode(text)),
)


def as_in_id(text: str) -> str:
    """As pytest writes a parameter in a test's id."""
    return text.encode("unicode_escape").decode()


def as_variable(name: str) -> str:
    """HF_TOKEN for `--hf-token`, `hf.token` or `hfToken`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[^A-Za-z0-9]+", "_", words).strip("_").upper()


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    variable = as_variable(name)
    if name in ("key", "pass", "private") or _ORDINARY_NAME.search(variable):
        return False
    return bool(_SECRET_NAME.search(variable if name.isupper() else _COMPOUND.sub("", variable)))


def is_ordinary(value: str) -> bool:
    """A switch, a small number, a placeholder or a path is no secret, whatever its name."""
    is_path = "/" in value and os.path.exists(os.path.expanduser(value))
    return is_path or is_placeholder(value) or bool(_ORDINARY_VALUE.fullmatch(value))


def is_placeholder(value: str) -> bool:
    """Whether it only stands for a secret, as $TOKEN, {password} and our own labels do."""
    return bool(_PLACEHOLDER.fullmatch(value))


def looks_random(text: str) -> bool:
    """Whether `text` is unlikely to be a word that a message has for reasons of its own."""
    return len(text) >= 20 or (len(text) >= SHORTEST and is_mixed(text))


def is_mixed(text: str) -> bool:
    return any(map(str.isdigit, text)) and any(map(str.isalpha, text))


def is_credential(name: str, value: str) -> bool:
    """Whether a name and value seen in output are a secret. The value must look like one too."""
    if not is_secret_name(name):
        return False
    return looks_random(value) and " " not in value and not is_ordinary(value)


def in_variable(name: str, value: str) -> Iterator[tuple[str, str]]:
    """Each secret that a variable holds, as (the name of a variable to supply it, its value)."""
    is_pin = value.isdigit() and len(value) >= 4 and "PASSW" in name.upper()
    if is_secret_name(name) and (is_pin or not is_ordinary(value)):
        yield as_variable(name), value
    for password in URL_PASSWORD.findall(value):
        if not is_placeholder(password):
            yield as_variable(f"{name}_PASSWORD"), password


def in_command(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for before, word in zip(["", *words], words, strict=False):
        is_value = re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-")
        # After a flag such as --use-auth comes the next argument, which may be a test's id.
        is_flag = re.match(r"--(no|use|with|without|skip|enable|disable)[-_]", before)
        if is_value and not (is_flag or ".py::" in word or os.path.exists(word)):
            yield from in_variable(before, word) if is_secret_name(before) else ()
        yield from in_variable("URL", word)
        for found in _ASSIGNMENT.finditer(word):
            if is_secret_name(found[1]):
                value = word[found.end() :] if found.start() == 0 else found[2].partition(" ")[0]
                yield from in_variable(found[1], value)


def spellings(value: str) -> set[str]:
    """The value and its parts, as they are and as escaped once or twice on their way to a file."""
    parts = {value, value.strip(), unquote(value)}
    parts |= {line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST}
    parts |= set(filter(looks_random, re.split(r"""[\s,;:"']+""", value)))
    found = {escape(part) for part in parts for escape in _ESCAPES}
    found |= {escape(each) for each in found if len(each) < 200 for escape in _ESCAPES}
    if looks_random(value):
        # In the name of a test's tmp_path.
        found |= {re.sub(r"\W", "_", each) for each in (value, as_in_id(value))}
        # HTTP's basic authentication puts a name first, which shifts the groups of three bytes.
        data = os.fsencode(value)
        found |= {base64.b64encode(data[shift:]).decode() for shift in range(3)}
    return found - {""}
