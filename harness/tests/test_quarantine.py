"""The quarantine file, and what a run makes of it. It acts before any rank starts."""

import codecs
import datetime
import json
import re
from dataclasses import replace

import driver
import pytest
from flake_commands import rankwise
from record_commands import SAMPLES

from rankwise._flakes import quarantine
from rankwise._flakes.quarantine import FILE_NAME
from rankwise._settings import UsageError

SAMPLE = """\
# Disabled tests
version: 1

sub/test_it.py::TestA::test_x[a # b]
    reason: naïve read, see #12
    link: https://example.com/12#top
    hardware: cuda, xpu
    expires: 2031-02-03

DISABLED test_y (__main__.TestB)
    reason: hangs
"""


def read(folder, content):
    (folder / FILE_NAME).write_bytes(content if isinstance(content, bytes) else content.encode())
    return quarantine.read(folder / FILE_NAME)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        codecs.BOM_UTF8 + SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-16"),
        codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
        SAMPLE.encode("utf-32"),
        codecs.BOM_UTF32_BE + SAMPLE.encode("utf-32-be"),
        SAMPLE.encode("utf-16-le"),
        b"# \x81 caf\xe9" + SAMPLE.encode().replace(b"-03", b"-03  # d\xe9j\xe0"),
        SAMPLE.replace("\n", "\r").rstrip(),
        SAMPLE.replace("\n", " \t\n\xa0 ").replace(": ", " :  ").replace(" (", "  ( "),
        SAMPLE.replace("    ", "").replace("reason", "Reason").replace("cuda, xpu", "CUDA xpu"),
        SAMPLE.replace("sub/", ".\\sub\\").replace("2031-02-03", "2031/2/3  # soon"),
        SAMPLE.replace("DISABLED ", "").replace("TestB)", "TestB.test_y)"),
    ],
    ids=lambda content: "",
)
def test_the_file_reads_the_same_however_it_is_saved(tmp_path, content):
    first, second = read(tmp_path, content)
    assert (first.line, first.name) == (4, "sub/test_it.py::TestA::test_x[a # b]")
    assert (first.reason, first.link) == ("naïve read, see #12", "https://example.com/12#top")
    assert (first.hardware, first.expires) == (("cuda", "xpu"), datetime.date(2031, 2, 3))
    assert (second.line, second.name) == (10, "DISABLED test_y (__main__.TestB)")
    assert (second.reason, second.hardware, second.expires) == ("hangs", (), None)


def test_a_file_in_windows_1252_loses_only_the_accents_of_its_reasons(tmp_path):
    first, second = read(tmp_path, SAMPLE)
    lossy = replace(first, reason="na\ufffdve read, see #12")
    assert read(tmp_path, SAMPLE.encode("cp1252")) == [lossy, second]
    quarantine.append(tmp_path / FILE_NAME, ["t.py::test_z\n    reason: déjà vu"])
    assert (tmp_path / FILE_NAME).read_bytes().startswith(SAMPLE.encode("cp1252"))
    assert quarantine.read(tmp_path / FILE_NAME)[2].reason == "déjà vu"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (SAMPLE.replace("test_x", "test_é").encode("cp1252"), 4),
        (SAMPLE.replace("TestB", "TestÉ").encode("cp1252"), 10),
        (SAMPLE.replace("    link", "\xa0link").encode("cp1252"), 6),
        (SAMPLE.encode() + "t.py::test_z\r\n".encode("utf-16-le"), 12),  # PowerShell's >>
    ],
    ids=["id", "title", "indent", "mixed"],
)
def test_bytes_that_would_change_an_entry_name_their_line_and_the_cure(tmp_path, content, line):
    with pytest.raises(UsageError, match=f"{FILE_NAME}:{line}: .*; save the file as UTF-8"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("version: 1", "version: 2", ":2: this is version 2"),
        ("version: 1", "reason: early", ":2: reason comes before any test"),
        ("expires", "expire", ":8: unknown field 'expire'; did you mean expires?"),
        ("2031-02-03", "03/02/2031", ":8: '03/02/2031' is not a date"),
        ("2031-02-03", "2031-02-30", ":8: '2031-02-30' is not a date"),
        ("cuda,", "gpu,", ":7: unknown hardware 'gpu'"),
        ("link", "reason", ":6: a second reason for the test on line 4"),
        (" (__main__.TestB)", "", ":10: 'DISABLED test_y' is not a pytest id"),
        ("reason: hangs", "", ":10: say why"),
        ("reason: hangs", "reason: hangs\n  as in test_it.py", ":12: 'as in test_it.py' is not"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, old, new, complaint):
    with pytest.raises(UsageError, match=re.escape(FILE_NAME + complaint)):
        read(tmp_path, SAMPLE.replace(old, new))


@pytest.mark.parametrize(
    ("name", "meant", "spared"),
    [
        ("t.py::TestA", "::TestA::test_x", "::TestAB::test_x"),
        ("t.py::test_x", "::test_x[1]", "::test_xy"),
        ("t.py::test_x[1]", "::test_x[1]", "::test_x[10]"),
        ("DISABLED test_x (__main__.TestA)", "::TestAB::test_x", "::TestBA::test_x"),
        ("test_x (__main__.TestA)", "::TestACUDA::test_x_cuda_float32", "::TestA::test_x_big"),
    ],
)
def test_an_id_means_whole_names_and_a_title_what_it_does_in_pytorch(tmp_path, name, meant, spared):
    (entry,) = read(tmp_path, f"{name}\nreason: r")
    assert entry.means(meant) and not entry.means(spared)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_appending_keeps_the_encoding_and_the_line_ends(tmp_path, encoding, newline):
    def saved(text):
        mark = "\ufeff" if encoding.endswith("-be") else ""
        return (mark + text).replace("\n", newline).encode(encoding)

    block = "t.py::test_z\n    reason: déjà vu, 5 €"
    read(tmp_path, saved(SAMPLE))
    quarantine.append(tmp_path / FILE_NAME, [block])
    assert (tmp_path / FILE_NAME).read_bytes() == saved(f"{SAMPLE}\n{block}\n")
    assert read(tmp_path, saved("")) == []
    quarantine.append(tmp_path / FILE_NAME, [block])
    assert quarantine.read(tmp_path / FILE_NAME)[0].reason == "déjà vu, 5 €"


@pytest.fixture
def project(tmp_path):
    driver.write(
        tmp_path,
        """
        import unittest
        class TestA(unittest.TestCase):
            def test_broken(self): assert False
            def test_mended(self): pass
            def test_skips(self): self.skipTest("no")
            def test_on_cuda(self): pass
        class TestB:
            def test_free(self): pass
        """,
    )
    (tmp_path / "pytest.ini").touch()
    (tmp_path / FILE_NAME).write_text(
        "test_it.py::TestA::test_broken\nreason: a race\nlink: https://example.com/1\n"
        "DISABLED test_mended (__main__.TestA)\nreason: old\nexpires: 2020-01-01\n"
        "test_it.py::TestA::test_skips\nreason: r\n"
        "test_it.py::TestA::test_on_cuda\nreason: r\nhardware: cuda\n"
        "test_it.py::TestA::test_renamed\nreason: r\n"
        "DISABLED test_z (__main__.TestGone)\nreason: r\n"
    )
    return tmp_path


def flagged(output):
    return re.findall(rf"^(EXPIRED|UNMATCHED) {FILE_NAME}:(\d+)", output, re.MULTILINE)


ALL_FLAGS = [("EXPIRED", "4"), ("UNMATCHED", "12"), ("UNMATCHED", "14")]


@pytest.mark.parametrize("options", [[], ["-n2"]], ids=["plain", "xdist"])
def test_quarantined_tests_are_skipped_and_shown(project, options):
    run = driver.run_pytest(project, "-q", *options)
    assert run.code == 0
    assert run.cases["TestA.test_broken"].message == (
        f"quarantined ({FILE_NAME}:1): a race; https://example.com/1"
    )
    assert "EXPIRED on 2020-01-01" in run.cases["TestA.test_mended"].message
    assert run.cases["TestA.test_on_cuda"].outcome == "passed"
    assert run.output.count("QUARANTINED test_it.py::TestA::") == 3
    assert flagged(run.output) == ALL_FLAGS


def test_a_partial_run_does_not_flag_what_it_cannot_see(project):
    run = driver.run_pytest(project, "test_it.py::TestB")
    assert flagged(run.output) == [("EXPIRED", "4")]


def test_a_file_serves_its_own_folder_and_spares_a_skipped_module(tmp_path):
    for folder in ("near", "far"):
        (tmp_path / folder).mkdir()
        driver.write(
            tmp_path / folder, "class TestAOnMeta:\n def test_x(self): pass", f"test_{folder}.py"
        )
    driver.write(tmp_path / "near", "import pytest; pytest.importorskip('absent')")
    (tmp_path / "near" / FILE_NAME).write_text(
        "test_x (__main__.TestA)\nreason: r\ntest_it.py::test_y\nreason: r"
    )
    run = driver.run_pytest(tmp_path)
    assert re.findall(r"QUARANTINED (\S+)", run.output) == [
        "near/test_near.py::TestAOnMeta::test_x"
    ]
    assert "1 passed" in run.output and "UNMATCHED" not in run.output


@pytest.mark.parametrize("hunting", [False, True], ids=["pytest", "hunt"])
def test_rerunning_only_them_says_which_can_return(project, hunting):
    if hunting:
        run = rankwise(project, "quarantine", "rerun", "--runs=59")
    else:
        run = driver.run_pytest(project, "--rankwise-quarantined=only", "--rankwise-repeat=58")
    assert run.code == 1
    assert "test_free" not in run.output
    assert re.findall(r"^(CAN RETURN|STAYS) \S+::(\w+): ([\w ,]+) \(", run.output, re.M) == [
        ("STAYS", "test_broken", f"passed 0 of {59 if hunting else 58}"),
        ("CAN RETURN", "test_mended", "passed 59 of 59")
        if hunting
        else ("STAYS", "test_mended", "passed 58 of 58, but it takes 59 runs to tell"),
        ("STAYS", "test_skips", "it was skipped, so nothing is known"),
    ]


def test_the_version_1_sample_still_opens():
    entries = quarantine.read(SAMPLES / "quarantine-v1.txt")
    assert [(entry.cls, entry.method, entry.why) for entry in entries] == [
        ("TestA", "test_a", "disabled in PyTorch; https://example.com/1; until 2031-06-30"),
        ("TestB", "test_b", "disabled in PyTorch; https://example.com/2; on xpu; until 2031-06-30"),
    ]


def test_a_rare_failure_takes_more_runs_to_clear(project):
    (project / FILE_NAME).write_text("test_it.py::TestA::test_mended\nreason: r\nrate: 0,5 %")
    assert "but it takes 598 runs to tell" in rankwise(project, "quarantine", "rerun").output


def test_check_fails_until_the_file_is_in_order(project):
    run = rankwise(project, "quarantine", "check")
    assert (run.code, flagged(run.output)) == (1, ALL_FLAGS)
    (project / FILE_NAME).write_text("test_it.py::TestA::test_broken\nreason: naïve", "utf-8")
    assert rankwise(project, "quarantine", "check", env={"PYTHONIOENCODING": "ascii"}).code == 0
    run = rankwise(project, "quarantine", "check", "--file=absent.txt")
    assert run.code == 2 and "cannot read" in run.output


def test_import_adds_to_the_file_once_and_in_its_encoding(tmp_path):
    original = SAMPLE.replace("\n", "\r\n").rstrip().encode("utf-16")
    (tmp_path / FILE_NAME).write_bytes(original)
    tests = {
        "test_a (__main__.TestA)": ["https://example.com/1", []],
        "test_b (__main__.TestA)": ["2", "https://example.com/2", ["rocm", "xpu"]],
        "test_c (__main__.TestA)": ["https://example.com/3", ["linux", "mac"]],
        "test_d (__main__.TestA)": ["https://example.com/4", ["rocm"]],
        "test_e (__main__.TestA)": ["https://example.com/6", ["cuda", "amiga"]],
        "test_f (__main__.TestA)": ["https://example.com/7", ["amiga", "win"]],
        "test_y (__main__.TestB)": ["https://example.com/5", []],
    }
    (tmp_path / "disabled.json").write_text(json.dumps(tests), "utf-8-sig")
    command = ("quarantine", "import", "disabled.json", "--expires=2031-01-01")
    output = rankwise(tmp_path, *command).output
    assert "test_d (__main__.TestA) is disabled only on rocm" in output
    assert "4 added, 1 already there, 2 left out" in output
    assert "0 added, 5 already there" in rankwise(tmp_path, *command).output
    assert (tmp_path / FILE_NAME).read_bytes().startswith(original)
    added = quarantine.read(tmp_path / FILE_NAME)[2:]
    assert [(e.method, e.link[-1], e.hardware, e.expires.year) for e in added] == [
        ("test_a", "1", (), 2031),
        ("test_b", "2", ("xpu",), 2031),
        ("test_c", "3", (), 2031),
        ("test_e", "6", (), 2031),
    ]


@pytest.mark.parametrize("text", ['{\n"a": }', "[]", '{"test_a (__main__.T)": ["l", []], "b": 1}'])
def test_a_bad_import_writes_nothing(tmp_path, text):
    (tmp_path / "disabled.json").write_text(text)
    run = rankwise(tmp_path, "quarantine", "import", "disabled.json")
    assert run.code == 2 and "expected {" in run.output
    assert not (tmp_path / FILE_NAME).exists()
