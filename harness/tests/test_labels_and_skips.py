"""A simulated run says so everywhere, and skips are counted. Neither needs ranks to show."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import driver
import pytest
from record_commands import SAMPLES, bundles, rankwise

from rankwise._formats import archive, run_record
from rankwise._reports import gather, page, summary

SOURCE = """
    import pytest
    from rankwise import _settings

    def test_passes(): pass
    def test_fails():
        settings = _settings.current()
        raise ValueError(f"{settings.device} {settings.simulate}")
    @pytest.mark.parametrize("what", ["Triton", "graphs", "Triton"])
    def test_skips(what, request):
        request.node.user_properties.append(("rankwise_not_simulated", what))
        pytest.skip(f"not simulated: {what}")
    @pytest.mark.xfail
    def test_expected(): assert False
    def test_quarantined(): pass
"""
COUNTS = {"failed": 1, "quarantined": 1, "skipped": 3, "expected failure": 1, "passed": 1}
NO_DEVICE = {"RANKWISE_TEST_INVENTORY": "cuda=0"}


def project(folder):
    (folder / "rankwise-quarantine.txt").write_text("test_it.py::test_quarantined\nreason: r")
    driver.write(folder, SOURCE)
    return folder


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("simulated"))
    variables = {"RANKWISE_RECORD": "run.jsonl", "RANKWISE_BUNDLES": "out", **NO_DEVICE}
    options = ["--rankwise-device=cuda", "--rankwise-simulate", "--rankwise-max-skips=3"]
    run = driver.run_pytest(folder, *options, env=variables)
    return SimpleNamespace(folder=folder, run=run, bundle=bundles(run)["test_fails"])


def test_the_terminal_says_simulated_and_counts_what_is_not(simulated):
    header, _, rest = simulated.run.output.partition("collected")
    assert "simulated cuda devices" in header and "simulated cuda devices" in rest
    assert "3 skipped as not simulated" in rest
    assert "2 x not simulated: Triton\n1 x not simulated: graphs" in rest
    assert "too many" not in rest


@pytest.mark.parametrize("name", ["run.jsonl", "report.xml", "out"])
def test_simulated_results_have_a_column_of_their_own(simulated, tmp_path, name):
    real = tmp_path / "real.jsonl"
    real.write_text((SAMPLES / "record-v1.jsonl").read_text().replace('"cpu"', '"cuda"'))
    found = gather.gather([simulated.folder / name, real])
    assert found.hardware == ["cpu", "cuda", "cuda (simulated)", "xpu"]
    assert {cell.hardware: cell.counts for cell in found.cells} == {
        "cuda": {"failed": 1, "passed": 1},
        "cuda (simulated)": {"failed": 1} if name == "out" else COUNTS,
    }
    assert "rankwise: 1 failed, 1 passed, 1 failed (simulated)" in summary.render(found)
    assert "<th>cuda</th><th>cuda (simulated)</th>" in page.render(found)


def test_a_simulated_bundle_replays_simulated(simulated, tmp_path):
    done = rankwise(tmp_path, "repro", simulated.bundle, **NO_DEVICE)
    assert "Ran on   cuda (simulated)" in done.stdout
    assert "The same failure came back." in done.stdout and "hardware: was" not in done.stdout
    done = rankwise(tmp_path, "repro", simulated.bundle, "--cpu")
    assert "hardware: was cuda (simulated), is cpu" in done.stdout
    assert "now: ValueError: cpu False" in done.stdout


def test_a_real_bundle_is_simulated_only_on_request(simulated, tmp_path):
    bundle = archive.read(simulated.bundle)
    manifest = replace(bundle.manifest, simulated=False, settings={"device": "cuda"})
    path = archive.write(replace(bundle, manifest=manifest), tmp_path)
    done = rankwise(tmp_path, "repro", path, RANKWISE_SIMULATE="1", **NO_DEVICE)
    assert done.returncode == 2 and "or --simulate" in done.stdout
    done = rankwise(tmp_path, "repro", path, "--simulate", **NO_DEVICE)
    assert "hardware: was cuda, is cuda (simulated)" in done.stdout
    assert "now: ValueError: cuda True" in done.stdout
    done = rankwise(tmp_path, "repro", SAMPLES / "bundle-v1.tar.zst", "--simulate")
    assert done.returncode == 2 and "ran on cpu, which is not simulated" in done.stdout


def test_searches_keep_the_simulation(simulated):
    options = ["--", "--rankwise-device=cuda", "--rankwise-simulate"]
    done = rankwise(simulated.folder, "bisect", "test_it.py::test_fails", *options)
    assert "ValueError: cuda True" in done.stdout and "simulated cuda devices" in done.stdout
    assert f"rankwise hunt test_it.py::test_fails {' '.join(options)}" in done.stdout


def test_a_hunt_in_a_target_keeps_the_simulation(tmp_path):
    wrapper = tmp_path / "bazelw"
    wrapper.write_text(f"#!{sys.executable}\nimport sys; print(sys.argv)")
    wrapper.chmod(0o755)
    assert "'--config=sim'" in rankwise(tmp_path, "hunt", "//a:b", RANKWISE_SIMULATE="1").stdout


@pytest.mark.parametrize("option", ["--rankwise-repeat=2", "-n2"])
def test_a_run_over_its_skip_budget_is_red(tmp_path, option):
    options = ["-k", "not fails", "--rankwise-max-skips=2", "--rankwise-record=run.jsonl", option]
    run = driver.run_pytest(project(tmp_path), *options)
    complaint = (
        "too many tests skipped: 3, and max_skips is 2. Mend the causes, or raise max_skips: "
        "2 x not simulated: Triton; 1 x not simulated: graphs"
    )
    assert run.code == 1 and complaint in run.output
    assert run_record.read(tmp_path / "run.jsonl").exit_code == 1
    for name in ("run.jsonl", "report.xml"):
        assert [e.note for _, e in gather.gather([tmp_path / name]).having("failed")] == [complaint]


def test_a_pytest_inside_a_test_leaves_the_record_alone(tmp_path):
    source = """
        import subprocess, sys
        def test_outer():
            subprocess.run([sys.executable, "-m", "pytest", "-k", "inner"], check=True)
        def test_inner(): pass
    """
    driver.run_pytest(tmp_path, driver.write(tmp_path, source), env={"RANKWISE_RECORD": "r.jsonl"})
    record = run_record.read(tmp_path / "r.jsonl")
    assert [result.test for result in record.results] == record.selected
    assert len(record.selected) == 2
