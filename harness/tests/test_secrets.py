"""Made-up secrets go into runs by every way that we know, and into no file that comes out."""

import base64
import html
import json
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import quote
from xml.etree import ElementTree

import pytest
import zstandard
from driver import environment, run_pytest
from record_commands import project, rankwise, write_record

from rankwise import _secrets
from rankwise._flakes.quarantine import read as read_quarantine
from rankwise._formats import archive, run_record
from rankwise._formats.schema import StoredCause
from rankwise._frontends import rerun
from rankwise._secrets import known, search

# Each secret has "zq" and a digit at both ends, and no escaping changes those.
LEAK = re.compile(rb"zq\d")
VARIABLES = {
    "HUB_TOKEN": "zq1-made-up-for-a-test-of-the-hub-zq1",
    "OTHER_TOKEN": "zq2-made-up-too-zq2",
    "ODD_PASSWORD": "zq3 <é&'\"\\/%> zq3",
    "SIGNING_KEY": "zq4-first-line-zq4\nzq4-second-line-zq4",
    "DATABASE_URL": "db://me:zq5-in-a-url-zq5@host/x",
    "TAKEN_TOKEN": "zq9-taken-by-conftest-zq9",
    "TOKENIZERS_PARALLELISM": "false",
}
FILES = {
    "conftest.py": """
        import os
        TAKEN = os.environ.pop("TAKEN_TOKEN", "")

        def pytest_runtest_setup():
            print(TAKEN)

        def pytest_addoption(parser):
            parser.addoption("--api-key")
            parser.addoption("--max-tokens")
    """,
    "test_it.py": f"""
        import json, os, shlex, sys, urllib.parse
        import pytest

        E = os.environ
        SPELT_OUT = "{VARIABLES["OTHER_TOKEN"]}"

        @pytest.mark.parametrize("token", [E.get("HUB_TOKEN"), SPELT_OUT, E.get("ODD_PASSWORD")])
        def test_id(token, tmp_path, pytestconfig):
            print(tmp_path, sys.argv, "TOKENIZERS_PARALLELISM=false")
            if token and pytestconfig.getoption("api_key"):
                assert {{"token": token * 3}} == token

        @pytest.mark.parametrize("name", {list(VARIABLES)[:5]})
        def test_escaped(name, record_property):
            value = E[name]
            record_property("used", value)
            print(json.dumps(repr(value)), shlex.quote(value), file=sys.stderr)
            pytest.skip(f"{{value}} {{value.encode()}} {{urllib.parse.quote(value, safe='')}}")

        @pytest.mark.parametrize("token", [f"zq{{6}}-late-{{x}}-zq{{6}}" for x in "ab"])
        def test_set_by_a_fixture(token, monkeypatch):
            monkeypatch.setenv("LATE_TOKEN", token)
            pytest.xfail(token)

        @pytest.mark.ranks(1)
        def test_set_in_a_rank(world):
            E["RANK_TOKEN"] = token = f"zq{{7}}-in-a-rank-zq{{7}}"
            print(token, E["SIGNING_KEY"])
            del E["RANK_TOKEN"]
            raise RuntimeError(token)

        @pytest.mark.ranks(1)
        @pytest.mark.parametrize("token", [E.get("HUB_TOKEN")])
        def test_ranked_id(world, token):
            raise RuntimeError(token)
    """,
}
OPTIONS = ["--api-key", "zq8", "--max-tokens", "100000"]


def leaks(folder):
    """Of every file under `folder`, and its name, the places that show a secret."""
    found = []
    # A bundle's name ends in eight random letters and digits, which may happen to look like one.
    names = (each.name.removesuffix(archive.SUFFIX) for each in folder.rglob(f"*{archive.SUFFIX}"))
    endings = [name[-9:].encode() for name in names]
    for path in folder.rglob("*"):
        data = path.read_bytes() if path.is_file() else b""
        data = zstandard.decompress(data) if path.name.endswith(archive.SUFFIX) else data
        data += bytes(path.relative_to(folder))
        for ending in endings:
            data = data.replace(ending, b"")
        found += [(path.name, data[max(0, m.start() - 60) : m.end()]) for m in LEAK.finditer(data)]
    return found


@pytest.fixture(scope="module", params=[[], ["-n1"]], ids=["alone", "xdist"])
def ran(request, tmp_path_factory):
    root = project(tmp_path_factory.mktemp("secrets") / "project", FILES)
    out = root.with_name("out")
    options = [f"--rankwise-{name}={out}/{name}" for name in ("bundles", "record", "log-dir")]
    run = run_pytest(root, *options, *OPTIONS, *request.param, "-ojunit_logging=all", env=VARIABLES)
    (root / "report.xml").rename(out / "report.xml")
    return SimpleNamespace(run=run, out=out, is_alone=not request.param)


def test_no_file_of_a_run_holds_a_secret(ran):
    assert len(list(ran.out.glob("bundles/*"))) == 5, ran.run.output
    (log,) = ran.out.glob("log-dir/*test_set_in_a_rank*/rank0.log")
    assert log.read_text().endswith("[redacted] [redacted]\n")
    assert not leaks(ran.out), leaks(ran.out)


def test_tests_stay_apart_and_ordinary_values_stay(ran):
    record = run_record.read(ran.out / "record")
    assert len(set(record.selected)) == len(ran.run.cases) == 12
    assert [result.test for result in record.results] == record.selected
    assert (record.running, record.exit_code) == ({}, 1)
    output = ran.run.cases["test_id[[redacted:HUB_TOKEN]]"].output
    assert "TOKENIZERS_PARALLELISM=false" in output
    assert not ran.is_alone or "'--api-key', '[redacted]', '--max-tokens', '100000'" in output


@pytest.mark.parametrize("ran", [[]], indirect=True, ids=["alone"])
def test_a_bundle_replays_with_the_variables_or_else_names_them(ran, tmp_path):
    (bundle,) = ran.out.glob("bundles/test_id_redacted_ODD_PASSWORD*")
    other = {"ODD_PASSWORD": "another\\é'password", "API_KEY": "new"}
    done = rankwise(tmp_path, "repro", bundle, **VARIABLES | other)
    assert (done.returncode, "The same failure came back." in done.stdout) == (1, True), done.stdout
    done = rankwise(tmp_path, "repro", bundle, **VARIABLES)
    assert (done.returncode, "Set API_KEY, " in done.stdout) == (2, True), done.stdout
    done = rankwise(tmp_path, "repro", bundle)
    assert done.returncode == 2 and re.search("Set .*ODD_PASSWORD, OTHER_TOKEN", done.stdout)


def test_a_scripts_command_line(tmp_path):
    script = "import sys; print(*sys.argv[1:]); raise ValueError(len(sys.argv[1]))"
    project(tmp_path, {"train.py": script})
    words = ["--hf-token=zq1", "--api-key", "zq2", "token=zq3", "db://me:zq4@host/x"]
    words += ["--tokenizer", "gpt2"]
    options = ["--bundles=out", "--record=out/run.jsonl", "--log-dir=out"]
    done = rankwise(tmp_path, "run", *options, "train.py", *words)
    assert done.returncode == 1 and leaks(tmp_path / "out") == []
    assert re.search(r'Rerun: .* --hf-token="\$\{HF_TOKEN:\?\}" .* --tokenizer gpt2', done.stdout)
    given = {"HF_TOKEN": 'a"c', "API_KEY": "b", "TOKEN": "c", "URL_PASSWORD": "d"}
    done = rankwise(tmp_path, "repro", *tmp_path.glob("out/*.zst"), **given)
    assert "The same failure came back." in done.stdout
    assert '--hf-token=a"c --api-key b token=c db://me:d@host/x --tokenizer gpt2' in done.stdout


def test_the_bazel_runners_files_when_pytest_dies(tmp_path):
    source = """
        import os, pytest
        @pytest.mark.parametrize("token", [os.environ["HUB_TOKEN"], f"zq{6}-late-a-zq{6}"])
        def test_it(token, monkeypatch):
            monkeypatch.setenv("LATE_TOKEN", token)
            pytest.skip(token) if "hub" in token else os._exit(3)
    """
    (out := tmp_path / "out").mkdir()
    root = project(tmp_path / "main", {"test_it.py": source})
    bazel = {"XML_OUTPUT_FILE": f"{out}/test.xml", "TEST_UNDECLARED_OUTPUTS_DIR": str(out)}
    bazel |= {"RUNFILES_DIR": str(tmp_path), "TEST_WORKSPACE": "main"}
    variables = environment(root, **VARIABLES, **bazel, RANKWISE_RUNTIME_DIGEST="0" * 64)
    command = [sys.executable, "-m", "rankwise._bazel", "test_it.py"]
    assert subprocess.run(command, cwd=root, env=variables, capture_output=True).returncode == 1
    cases = ElementTree.parse(out / "test.xml").findall(".//testcase")
    assert [case[-1].tag for case in cases] == ["skipped", "error"]
    assert len(list(out.glob("*.zst"))) == 1 and leaks(out) == []


def test_reports_of_results_that_hold_secrets(tmp_path, learn):
    hub, other, odd = (VARIABLES[name] for name in ("HUB_TOKEN", "OTHER_TOKEN", "ODD_PASSWORD"))
    cause = StoredCause(f"refused {odd}", "x" * 3990 + hub)
    outcomes = {"test_it.py::test_it[ONE]": "r", "test_it.py::test_it[TWO]": "."}
    for day in range(2):  # a proposal needs a history
        write_record(old := tmp_path / f"old{day}.jsonl", day, outcomes, cause=cause)
        old.write_text(old.read_text().replace("ONE", hub).replace("TWO", other))
    case = f'<testcase name="t[{hub}]"><failure message="{html.escape(odd)}"/></testcase>'
    (tmp_path / "foreign.xml").write_text(f"<testsuite>{case}</testsuite>")
    outputs = [f"--{name}=out/{name}" for name in ("output", "markdown", "quarantine", "durations")]
    words = ["report", ".", *outputs, "--history=out/history", "--annotations"]
    done = rankwise(tmp_path, *words, **VARIABLES)
    assert "on cpu::[redacted]" in done.stdout and "zq" not in done.stdout, done.stdout
    assert leaks(tmp_path / "out") == []
    assert len(json.loads((tmp_path / "out/durations").read_text())["seconds"]["cpu"]) == 2
    learn(VARIABLES)
    (entry,) = read_quarantine(tmp_path / "out/quarantine")
    assert entry.means(f"::test_it[{hub}]") and not entry.means(f"::test_it[{other}]")


@pytest.fixture
def learn(monkeypatch):
    """Makes this process know only the secrets of the given variables and command line."""
    secrets = []
    monkeypatch.setattr(known, "everything", lambda: secrets)
    for name, value in {"_secrets": secrets, "_values": set(), "_listeners": []}.items():
        monkeypatch.setattr(known, name, value)
    monkeypatch.setattr(search, "_index", search._Index())
    return lambda variables, *words: known.add_command(
        [*(f"{name}={value}" for name, value in variables.items()), *words]
    )


@pytest.mark.parametrize(
    "spell",
    [
        lambda value: json.dumps(json.dumps(value)),
        lambda value: repr(shlex.quote(value)),
        lambda value: quote(quote(value)),
        lambda value: html.escape(repr(value)),
        lambda value: f"'{value[:7]}...{value[-7:]}'",
        lambda value: f"{value[:9]}\n... 10 bytes cut ...\n{value[-6:]}",
        lambda value: value[:15],
        lambda value: "".join(f"[rank 0] {line}\n" for line in value.splitlines()),
    ],
)
@pytest.mark.parametrize("name", ["HUB_TOKEN", "ODD_PASSWORD", "SIGNING_KEY"])
def test_a_secret_is_found_however_it_is_spelt(learn, name, spell):
    learn(VARIABLES)
    text = _secrets.cut(f"a {spell(VARIABLES[name])} z")
    assert "zq" not in text and text.startswith("a ") and text.endswith(" z")
    assert _secrets.cut(text) == text


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Command '['tool', '--api-key', 'a1b2c3d4e5']' failed", "a1b2c3d4e5"),
        ("tool --client-secret=abc --fast", "abc"),
        ("GET https://host/x?a=1&access_token=a1b2c3d4e5&b=2", "a1b2c3d4e5"),
        ("{'Authorization': 'Bearer a1b2c3d4e5'}", "a1b2c3d4e5"),
        ("cannot reach redis://:1234@host", "1234"),
        ("wrong password hunter2 given", "hunter2"),
    ],
)
def test_what_stands_beside_a_secret_gives_it_away(learn, text, secret):
    learn({"DB_PASSWORD": "hunter2"})
    assert _secrets.cut(text) == text.replace(secret, "[redacted]")


def test_basic_authentication(learn):
    learn(VARIABLES)
    header = base64.b64encode(f"user:{VARIABLES['HUB_TOKEN']}".encode()).decode()
    assert header[12:-4] not in _secrets.cut(header)


def test_ordinary_text_is_left_alone(learn, tmp_path):
    variables = {"TOKENIZERS_PARALLELISM": "false", "USE_AUTH": "disabled", "MAX_TOKEN": "100000"}
    variables |= {"SSH_AUTH_SOCK": "/run/agent", "APP_CREDENTIALS": str(tmp_path)}
    variables |= {"TLS_KEY": "/nowhere/tls.pem", "PAD_TOKEN": "endoftext", "SORT_KEY": "timestamp"}
    words = ["--max-tokens", "100000", "--tokenizer", "gpt2-medium", "--token-selection=greedy"]
    words += ["--use-auth", "validation", "key=layer1.weight", "ssh://git@host/x"]
    learn(variables | {"DB_PASSWORD": "password", "A_TOKEN": "fake-0123456789-skip"}, *words)
    lines = [*(f"{name}={value}" for name, value in variables.items()), shlex.join(words)]
    lines += ["--api-key is required", "login(token=self.token, key=len)", "0123456789 passwords"]
    lines += ["KeyError: 'layer1.weight'", "bad token 'layer12345'", 'f"db://{user}:{pw}@host"']
    assert [_secrets.cut(line) for line in lines] == lines
    test = "password/test_password.py::test_password[1]"
    assert _secrets.label_id(test) == test
    source = b"def login(password): pass\n"
    assert _secrets.label_file("a.py", source) == source


def test_a_rerun_line_takes_secrets_from_the_shell(learn):
    learn(VARIABLES)
    words = ["echo", f"a.py::t[{VARIABLES['HUB_TOKEN']}]", "a.py::u[db://me:pw@host]", "it's"]
    line = rerun.command(words, {})
    said = subprocess.check_output(["/bin/sh", "-c", line], env={"HUB_TOKEN": "a b"}, text=True)
    assert said == "a.py::t[a b] a.py::u it's\n"
