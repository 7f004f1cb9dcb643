"""Puts rankwise in the place of a launcher's command that a test starts with `subprocess`.

A command is rewritten. A shell script is not ours to edit, so it finds stand-ins on its PATH.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise import _settings
from rankwise._frontends import running
from rankwise._frontends.launchers import elastic
from rankwise._frontends.launchers.launches import current_runner
from rankwise._launch.client import python
from rankwise._supervisor.attempt import seed_of

__tracebackhide__ = True
# At the start of a shell's command, after any assignments.
_IN_SHELL = re.compile(
    r"(^|[;&|(\n])(\s*(?:\w+=[^\s'\"]*\s+)*)"
    r"(?:(?:[\w./-]*/)?(?:torchrun|python[\d.]*(?: -u)? -m torch\.distributed\.run)(?=\s)"
    r"|(?=(?:[\w./-]*/)?(deepspeed|accelerate launch)\s))"  # these stay, as rankwise's script
)
# The same in a script, outside comments. The first group is there if PATH does not lead to it.
_IN_SCRIPT = re.compile(
    r"^(?:[^#\n]*[;&|(])?[ \t]*"
    r"""(?:(?:\w+=(?:"[^"\n]*"|'[^'\n]*'|[^\s"'])*|exec|env|time|nohup|if|then|else|do)[ \t]+)*"""
    r"([^\s#=]*/|[^\s#=]+(?: -u)? -m )?"
    r"(torchrun|deepspeed|accelerate launch|(?<=-m )torch\.distributed\.run)(?=\s)",
    re.MULTILINE,
)
_MAY_SET_PATH = re.compile(r"^[^#\n]*(\bPATH=|\bactivate\b)|^\s*(source|\.) ", re.MULTILINE)
_BEFORE_PROGRAM = re.compile(r"\w+=.*|-.*|(.*/)?(env|exec|time|nohup|(ba|da|z)?sh)", re.DOTALL)
_SHEBANG = re.compile(r"#!.*\b(ba|da|z)?sh\b")
_MOST_READ = 1 << 20


def _in_place_of(launcher: str) -> list[str]:
    chosen, ours = current_runner(), _settings.current()
    chosen.label(running.ADOPTED, launcher)
    seed = seed_of(ours, chosen.next_launch(chosen.caller(None)[2]))
    settings = _settings.for_bundle(replace(ours, seed=seed))
    return python("rankwise._cli.run", f"as_torchrun({settings!r})")


def _rewritten(command: Any, shell: bool) -> Any:
    """`command` with rankwise in the place of its launcher, or None if it starts none."""
    if shell and isinstance(command, str):
        found = [m for m in _IN_SHELL.finditer(command) if _is_unquoted(command[: m.end(2)])]
        for match in reversed(found):
            ours = shlex.join(_in_place_of(match[3] or "torchrun"))
            command = f"{command[: match.end(2)]}{ours} {command[match.end() :]}"
        return command if found else None
    if shell or not isinstance(command, list | tuple) or not command:
        return None
    words = [os.fsdecode(word) for word in command[:4] if isinstance(word, str | os.PathLike)]
    program = os.path.basename(words[0]) if words else ""
    if program == "torchrun":
        return [*_in_place_of("torchrun"), *command[1:]]
    if program == "deepspeed":
        return [*_in_place_of(program), *command]
    if program == "accelerate" and words[1:2] == ["launch"]:
        return [*_in_place_of("accelerate launch"), *command]
    at = 2 if words[1:2] == ["-u"] else 1
    if program.startswith("python") and words[at : at + 2] == ["-m", "torch.distributed.run"]:
        return [*_in_place_of("torchrun"), *command[at + 2 :]]
    return None


def _is_unquoted(before: str) -> bool:
    try:
        shlex.split(before)
    except ValueError:
        return False
    return True


def _programs(command: Any, shell: bool) -> Iterator[str]:
    """The words that the command runs. A script that it only copies or prints is not among them."""
    words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
    if shell and words:
        lexer = shlex.shlex(words[0].replace("\n", ";"), posix=True, punctuation_chars=True)
        lexer.whitespace_split, words = True, []
        with contextlib.suppress(ValueError):  # the shell will say what is wrong
            words.extend(lexer)
    is_next = True
    for word in words:
        if word in (";", "&", "&&", "|", "||", "("):
            is_next = True
        elif is_next and not _BEFORE_PROGRAM.fullmatch(word):
            is_next = False
            yield word


def _scripts(programs: Iterator[str], folder: Any) -> Iterator[tuple[str, str]]:
    """The name and the text of each program that is a shell script."""
    for word in programs:
        path = os.path.join(os.fsdecode(folder or ""), word)
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, errors="replace") as file:
                    text = file.read(100)
                    if word.endswith(".sh") or _SHEBANG.match(text):
                        yield os.path.basename(word), text + file.read(_MOST_READ)


def _write_stand_in(folder: Path, launcher: str) -> None:
    program, *verb = launcher.split()
    if program == "torchrun":
        lines = [f'exec {shlex.join(_in_place_of(launcher))} "$@"']
    elif real := elastic.on_path(program):
        lines = [f'[ "$1" = {each} ] || exec {shlex.quote(real)} "$@"' for each in verb]
        lines.append(f'exec {shlex.join([*_in_place_of(launcher), real])} "$@"')
    else:
        return
    (folder / program).write_text("\n".join(["#!/bin/sh", *lines, ""]))
    (folder / program).chmod(0o700)


def adopted(command: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What to give `Popen` in the place of these."""
    shell = options.get("shell", False)
    is_wrapped = shell and isinstance(command, list | tuple) and len(command) == 1
    if ours := _rewritten(command[0] if is_wrapped else command, shell):
        return ours, options
    launchers = set()
    for name, text in _scripts(_programs(command, shell), options.get("cwd")):
        for direct, launcher in _IN_SCRIPT.findall(text):
            if direct or _MAY_SET_PATH.search(text):  # it may well mean another Python's
                what = f"{launcher} in {name}, which may choose another Python"
                current_runner().label(running.NOT_ADOPTED, what)
            else:
                launchers.add(launcher)
    if not launchers:
        return command, options
    folder = Path(current_runner().session.scratch_path("launchers"))
    folder.mkdir()
    for launcher in sorted(launchers):
        _write_stand_in(folder, launcher)
    given = os.environ if options.get("env") is None else options["env"]
    path = os.pathsep.join([str(folder), *os.get_exec_path(given)])
    return command, {**options, "env": {**given, "PATH": path}}
