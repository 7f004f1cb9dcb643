"""`rankwise report` over many runs: histories, proposals, filters, annotations and times."""

import json
import os
import random
import subprocess
from datetime import datetime, timedelta, timezone

import driver
import pytest
from record_commands import SAMPLES, project, write_record

from rankwise import _origin
from rankwise._bazel import junit
from rankwise._bazel.verdict import JudgedRun, JudgedTest
from rankwise._cli import main
from rankwise._flakes import quarantine
from rankwise._formats import archive, durations, migration, schema
from rankwise._formats.schema import Header, StoredCause
from rankwise._reports import annotations, gather

TEST = "t.py::TestIt::test_it"


def history_of(folder, outcomes, **each_run):
    """One letter for each run, as `write_record` reads it, and one for each of its other fields."""
    for day, letter in enumerate(outcomes):
        fields = {name: values[day % len(values)] for name, values in each_run.items()}
        # Named against the order of time.
        write_record(folder / f"{999 - day}.jsonl", day, {TEST: letter}, **fields)
    ((_, past),) = gather.gather([folder]).troubled
    return past


@pytest.mark.parametrize(
    ("outcomes", "state", "first_bad"),
    [
        ("....F", "new", 4),
        ("..FFF", "known", 2),
        ("FFF", "known", 0),
        ("ssF", "new", 2),
        ("..FsF", "known", 2),
        ("..FF..", "fixed", 2),
        ("..F...", "fixed", 2),
        (".FFFF....F", "new", 9),
        (".F..F.", "flaky", 1),
        (".F..F..F", "flaky", 1),
        ("...r..", "flaky", 3),
        ("rrrrrrrrrr", "flaky", 0),
        (".F...F........FFFFFF", "known", 14),
        ("F.F.FF.F.F" + "." * 40, "fixed", 9),
        (".F..F" + "." * 60, "fixed", 4),
    ],
)
def test_states(tmp_path, outcomes, state, first_bad):
    past = history_of(tmp_path, outcomes)
    assert (past.state, past.first_bad.entry.origin.commit) == (state, f"c{first_bad}")
    assert past.rate == sum(map(outcomes.count, "Fr")) / len(outcomes.replace("s", ""))


@pytest.mark.parametrize(("commit", "state"), [("abc", "flaky"), ("abc-dirty", "fixed")])
def test_a_pass_on_the_code_that_failed_is_no_fix(tmp_path, commit, state):
    assert history_of(tmp_path, "F.", commit=[commit]).state == state


@pytest.mark.parametrize(
    ("outcomes", "field", "values", "said"),
    [
        (".F." * 4, "worker", "abc", ("known", "worker b")),
        ("...F.F.F.", "worker", "ab", ("known", "worker b")),
        ("..FF..", "worker", "aabbaa", ("known", "worker b")),
        ("F...F.F...F...F.F...F.F...F...", "worker", "ab", ("flaky", "worker a")),
        (".F." * 4, "worker", "a", ("flaky", "")),
        (".F...F......", "worker", "ab", ("flaky", "")),
        ("...FFF", "worker", "aaabbb", ("known", "")),
        (".F" * 4, "torch", "12", ("known", "torch 2")),
        ("..FF..", "torch", "112233", ("fixed", "")),
    ],
)
def test_what_the_failures_have_in_common(tmp_path, outcomes, field, values, said):
    past = history_of(tmp_path, outcomes, **{field: values})
    assert (past.state, past.only_on) == said


def test_a_break_that_came_with_a_torch_says_so(tmp_path):
    assert "torch went from 1 to 2" in history_of(tmp_path, "..FF", torch="1122").in_words


def test_luck_is_seldom_blamed_on_a_worker_or_a_commit(tmp_path):
    draw = random.Random(1)
    for day in range(30):
        outcomes = {f"t.py::test_{n}": "F" if draw.random() < 0.3 else "." for n in range(200)}
        write_record(tmp_path / f"{day}.jsonl", day, outcomes, worker="abc"[day % 3])
    found = [past for _, past in gather.gather([tmp_path]).troubled]
    assert sum(past.state == "flaky" and not past.only_on for past in found) >= 195


def test_a_worker_that_fails_other_tests_each_time_heads_the_table(tmp_path):
    for day in range(9):
        outcomes = {f"t.py::test_{n}": "F" if n == day and day % 3 == 2 else "." for n in range(9)}
        write_record(tmp_path / f"{day}.jsonl", day, outcomes, worker="abc"[day % 3])
    assert gather.gather([tmp_path]).workers == [("c", 27, 3, 3), ("a", 27, 0, 0), ("b", 27, 0, 0)]


def test_only_flaky_tests_are_proposed_and_the_entries_can_be_read(tmp_path):
    flaky = "a/t.py::test_flaky[x/y #1]"
    tests = {flaky: ".FF..F.F.", "a/t.py::test_broken": "....FFFFF", "a/t.py::test_w": ".F." * 3}
    for day in range(9):
        outcomes = {test: letters[day] for test, letters in tests.items()}
        write_record(tmp_path / f"runs/{day}.jsonl", day, outcomes, worker="abc"[day % 3])
    options = ["-o", str(tmp_path / "page.html"), "--quarantine", str(tmp_path / "new.txt")]
    assert main(["report", str(tmp_path / "runs"), *options]) == 0
    (entry,) = quarantine.read(tmp_path / "new.txt")
    assert (entry.name, entry.hardware, entry.expired) == (flaky, ("cpu",), False)
    assert entry.rate == pytest.approx(0.444)


def test_runs_are_not_added_up_and_builds_stay_apart(tmp_path):
    write_record(tmp_path / "1.jsonl", 1, {TEST: "F", "t.py::test_removed": "F"}, exit_code=None)
    write_record(tmp_path / "2.jsonl", 2, {TEST: "F"}, torch_build="nightly")
    write_record(tmp_path / "3.jsonl", 3, {TEST: "."})
    found = gather.gather([tmp_path, tmp_path / "3.jsonl"])
    assert {cell.hardware: cell.counts for cell in found.cells} == {
        "cpu": {"passed": 1},
        "cpu [nightly]": {"failed": 1},
    }
    assert [(past.test, past.absence) for _, past in found.troubled] == [
        ("t.py::test_removed", "now absent"),
        (TEST, ""),
    ]
    assert "1.jsonl ends after 2 results" in found.problems[0]


def test_jobs_that_share_a_file_hide_nothing_of_each_other(tmp_path):
    other = "t.py::test_other"
    write_record(tmp_path / "1.jsonl", 1, {TEST: "F", other: "d"}, commit="abc")
    write_record(tmp_path / "2.jsonl", 2, {TEST: "d", other: "."}, commit="abc")
    assert gather.gather([tmp_path]).counts == {"failed": 1, "passed": 1}
    write_record(tmp_path / "3.jsonl", 3, {TEST: ".", other: "d"}, commit="def")
    assert gather.gather([tmp_path]).cells[0].status == "partial"


def test_damaged_files_are_named_and_the_rest_is_shown(tmp_path, capsys):
    record = (SAMPLES / "record-v1.jsonl").read_text()
    files = {"good.jsonl": record, "torn.jsonl": record.replace('{"result"', "{", 1)}
    files |= {"empty.jsonl": "", "head.jsonl": record[9:], "cut.xml": "<testsuites><testsuite "}
    project(tmp_path / "runs", files | {"other.jsonl": '{"loss": 1}\n'})
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "p"), "--markdown=-"]) == 0
    output = capsys.readouterr()
    assert "rankwise: 1 failed, 1 passed, 4 unreadable" in output.out
    for text in (output.out, output.err, (tmp_path / "p").read_text()):
        assert all(name in text for name in files if name != "good.jsonl")
        assert "torn.jsonl, line 3" in text and "other.jsonl" not in text


SOURCE = """
    def test_a(): pass
    def test_b(): pass
    class TestMore:
        def test_c(self): pass
"""


@pytest.mark.parametrize(
    ("arguments", "status"),
    [([], "passed"), (["-k", "test_a", "-n2"], "partial"), (["test_it.py::test_a"], "partial")],
)
def test_a_filtered_run_is_no_green_suite_and_each_names_its_origin(tmp_path, arguments, status):
    driver.write(tmp_path, SOURCE)
    variables = {"RANKWISE_WORKER": "w", "RANKWISE_COMMIT": "abc", "RANKWISE_TORCH_BUILD": "n"}
    driver.run_pytest(tmp_path, "--rankwise-record=run.jsonl", *arguments, env=variables)
    for name in ("run.jsonl", "report.xml"):
        (cell,) = gather.gather([tmp_path / name]).cells
        assert (cell.hardware, cell.status) == ("cpu [n]", status)
        assert cell.deselected == (2 if arguments else 0)
        origin = cell.entries[0].origin
        assert (origin.worker, origin.commit, origin.torch[:2]) == ("w", "abc", "2.")


def test_bazels_results_join_a_history_once_for_each_time_that_they_ran(tmp_path):
    workspace, history = tmp_path / "workspace", tmp_path / "history"
    logs = tmp_path / "base/execroot/main/bazel-out/k8/testlogs"
    project(tmp_path, {"base/DO_NOT_BUILD_HERE": str(workspace), "workspace/file": ""})
    sample = archive.read(SAMPLES / "bundle-v1.tar.zst")
    test, commits = sample.manifest.test, []

    def night(day, ran_on, failed):
        """A pool's result, which names no commit. `ran_on` is an earlier day if it was cached."""
        when = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(days=day)
        git = ["git", "-C", workspace, "-c", "user.name=a", "-c", "user.email=a@example.com"]
        variables = os.environ | {"GIT_COMMITTER_DATE": when.isoformat()}
        for words in (["init", "-q"], ["commit", "-qm.", "--allow-empty"]):
            subprocess.run([*git, *words], env=variables, check=True)
        _origin.commit.cache_clear()
        commits.append(_origin.commit(str(workspace)))
        case, xml = JudgedTest(test, 2.04, ran=True), logs / "p/s_cpu_new/test.xml"
        xml.parent.mkdir(parents=True, exist_ok=True)
        if failed:
            case.causes.append(StoredCause("it broke"))
            bundle = archive.write(sample, xml.with_suffix(".outputs"))
            case.properties.append(("rankwise_bundle", str(bundle)))
        header = Header(f"2026-01-0{1 + ran_on}T00:00Z", "cpu", torch_build="new", worker="w")
        junit.write(JudgedRun([case], []), header, "//p:s_cpu_new", 1, str(xml))
        os.utime(xml, (when.timestamp() + 60,) * 2)
        gather.gather([logs], history)
        return gather.gather([logs], history)

    night(0, 0, False)
    night(1, 0, False)
    found = night(2, 2, True)
    ((cell, past),) = found.troubled
    assert (cell.suite, cell.hardware, past.state, past.rate) == ("//p:s", "cpu [new]", "new", 0.5)
    assert past.first_bad.entry.origin.commit == commits[2]
    assert archive.read(history / cell.entries[0].bundle).manifest.commit == commits[2]
    assert night(3, 0, False).troubled[0][1].state == "fixed"  # a revert, and a hit in the cache
    options = ["-o", str(tmp_path / "page.html"), "--durations", str(tmp_path / "times.json")]
    assert main(["report", str(history), *options]) == 0
    assert durations.read(tmp_path / "times.json").on("xpu") == {test: 2.0}


def frames(*places):
    lines = [f'  File "{path}", line {line}, in f\n    code' for path, line in places]
    return "\n".join(["Traceback (most recent call last):", *lines, "E: see t.py:99"])


TORCH = "/env/lib/python3.12/site-packages/torch/t.py"


@pytest.mark.parametrize(
    ("detail", "place"),
    [
        (frames(("/sandbox/x.runfiles/main/sub/a/t.py", 7), (TORCH, 1)), "sub/a/t.py,line=7"),
        (frames(("/w/sub/a/t.py", 7), ("/w/sub/lib/help.py", 3)), "sub/lib/help.py,line=3"),
        (
            "a/t.py:8: in test_it\n    f()\nlib/help.py:2: in f\nE   OSError",
            "sub/lib/help.py,line=2",
        ),
        ("rank  waits in  at\n0  barrier  t.py:5\n1  send  t.py:6", "sub/a/t.py,line=6"),
        (f'(most recent call first):\n  File "{TORCH}", line 1\n  f (t.py:4)', "sub/a/t.py,line=4"),
        (
            "0  barrier  t.py:5\n1  (running)\n\nrank 1, phase test:\n f (t.py:6)",
            "sub/a/t.py,line=6",
        ),
        ("killed", "sub/a/t.py,line=3"),
    ],
)
def test_an_annotation_points_at_the_users_line(tmp_path, detail, place):
    source = "def test_it(): ...\nclass TestIt:\n    def test_it(self): ..."
    project(tmp_path, {"sub/a/t.py": source, "sub/lib/help.py": "", "b/t.py": ""})
    summary = "100% bad\r\n::error::x"
    facts = migration.facts_in(
        "deadlock: rank 1 waits in send" if "barrier" in detail else summary, detail, (1,)
    )
    cause = StoredCause(summary, detail, (1,), facts)
    write_record(tmp_path / "r.jsonl", 0, {f"a/{TEST}[a,b]": "F"}, cause=cause)
    (command,) = annotations.commands(gather.gather([tmp_path / "r.jsonl"]), tmp_path)
    title = "a/t.py%3A%3ATestIt%3A%3Atest_it[a%2Cb] on cpu"
    assert command.startswith(f"::error file={place},title={title}::100%25 bad\\r%0A::error::x")
    assert "\n" not in command


def test_annotations_stay_out_of_the_job_summary(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    assert main(["report", str(SAMPLES / "record-v1.jsonl"), "--markdown=-"]) == 0
    output = capsys.readouterr()
    assert "::error file=test_sample.py,line=19," in output.err and "::error" not in output.out


@pytest.mark.parametrize("wrong", [{"seconds": "1"}, {"properties": []}, {"failure": {}}])
def test_a_value_of_the_wrong_type_is_refused(wrong):
    data = json.loads('{"test": "t", "outcome": "passed", "hardware": "cpu"}') | wrong
    with pytest.raises(schema.Malformed):
        schema.load(schema.Result, data)
