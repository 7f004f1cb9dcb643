"""Files that are not sound bundles. Each is refused before anything is unpacked or run."""

import io
import json
import os
import tarfile

import pytest
import zstandard
from record_commands import SAMPLES

from rankwise._cli import main
from rankwise._formats import archive

GOOD = (SAMPLES / "bundle-v1.tar.zst").read_bytes()


def altered(*extra, without=None, layout=None, **fields):
    """The sample, with fields of its manifest replaced and with more members."""
    output = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(zstandard.decompress(GOOD))) as old,
        tarfile.open(fileobj=output, mode="w") as new,
    ):
        for each in old:
            data = old.extractfile(each).read()
            if each.name == "bundle.json":
                manifest = json.loads(data) | fields
                manifest["layout"] |= layout or {}
                manifest.pop(without, None)
                data = json.dumps(manifest).encode()
            each.size = len(data)
            if each.name != without:
                new.addfile(each, io.BytesIO(data))
        for each in extra:
            new.addfile(each)
    return zstandard.compress(output.getvalue())


def member(name, kind=tarfile.REGTYPE, link=""):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, link
    return made


def expanding():
    compressor, block = zstandard.ZstdCompressor(level=1).compressobj(), bytes(1 << 24)
    blocks = (archive.MOST_UNPACKED >> 24) + 1
    return b"".join([*(compressor.compress(block) for _ in range(blocks)), compressor.flush()])


CASES = {
    "empty": (lambda: b"", "truncated"),
    "cut in the middle": (lambda: GOOD[: len(GOOD) // 2], "truncated"),
    "cut by one byte": (lambda: GOOD[:-1], "truncated"),
    "damaged": (lambda: GOOD[:-1] + bytes([GOOD[-1] ^ 1]), "damaged"),
    "a web page": (lambda: b"<html>Sign in</html>", "not a rankwise bundle"),
    "zstd of something else": (lambda: zstandard.compress(b"x" * 999), "not a rankwise bundle"),
    "another tar": (lambda: altered(without="bundle.json"), "not a rankwise bundle"),
    "another format": (lambda: altered(format="other"), "not a rankwise bundle"),
    "newer": (lambda: altered(version=3, test=[]), "version 3, which is newer"),
    "a field is missing": (lambda: altered(without="test"), "has no 'test'"),
    "a field is mistyped": (lambda: altered(world_size="4"), "'world_size' has the wrong type"),
    "unknown hardware": (lambda: altered(hardware="tpu"), "'tpu'"),
    "a bad variable": (lambda: altered(environment={"A=B": ""}), "no process can be given"),
    "a bad digest": (lambda: altered(bazel={"label": "", "runtime": "../x"}), "not a SHA-256"),
    "large": (lambda: GOOD + bytes(archive.MOST_PACKED), "too large"),
    "large once unpacked": (expanding, "too large"),
    "many files": (lambda: altered(*(member(f"files/{n}") for n in range(10_001))), "too large"),
    "a path that climbs": (lambda: altered(member("files/../../out")), "escapes"),
    "an absolute path": (lambda: altered(member("/out")), "escapes"),
    "a layout that climbs": (lambda: altered(layout={"directory": "../.."}), "escapes"),
    "a symlink": (lambda: altered(member("files/x", tarfile.SYMTYPE, "..")), "is a link"),
    "a hard link": (lambda: altered(member("files/x", tarfile.LNKTYPE, "../y")), "is a link"),
    "a pipe": (lambda: altered(member("files/x", tarfile.FIFOTYPE)), "not a plain file"),
    "a file in a file": (lambda: altered(member("files/test_sample.py/x")), "file and a folder"),
}


@pytest.mark.parametrize("case", CASES)
def test_refused(case, tmp_path, capsys):
    make, words = CASES[case]
    (tmp_path / "it.tar.zst").write_bytes(make())
    assert main(["repro", str(tmp_path / "it.tar.zst")]) == 2
    output, error = capsys.readouterr()
    assert words in error and "it.tar.zst" in error and error.count("\n") == 1
    assert not output
    assert os.listdir(tmp_path) == ["it.tar.zst"]


def test_what_is_not_a_file_is_refused(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert [main(["repro", str(tmp_path / name)]) for name in ("absent", ".", "pipe")] == [2] * 3
    assert capsys.readouterr().err.count("cannot use") == 3


def test_fields_and_members_from_a_later_release_are_ignored():
    assert archive.parse(altered(member("more/x"), colour="red")) == archive.parse(GOOD)


def test_a_bundles_text_cannot_drive_the_terminal(tmp_path, capsys):
    (tmp_path / "it").write_bytes(altered(test="a\x1b[2J"))
    assert main(["repro", "--inspect", str(tmp_path / "it")]) == 0
    assert "a\\x1b[2J" in capsys.readouterr().out
