"""The warm forks that most inner runs start from. Without them the tests pass, but slowly."""

from harness.tests import driver, warm

SOURCE = """
    import os, psutil, pytest, torch

    torch.runs = getattr(torch, "runs", 0) + 1

    @pytest.mark.ranks(2)
    def test_it(world, record_property):
        assert torch.runs == 1, "an earlier run has left this behind"
        ancestors = [" ".join(each.cmdline()) for each in psutil.Process().parents()]
        record_property("warm", any("warm_server" in command for command in ancestors))
        record_property("templates", sum("child.template" in command for command in ancestors))
        record_property("word", os.environ.get("RANKWISE_WORD", ""))
        hashes = [None, None]
        torch.distributed.all_gather_object(hashes, hash("name"))
        assert hashes[0] != hashes[1]
"""


def test_runs_share_their_imports_of_torch_and_nothing_else(tmp_path):
    name = driver.write(tmp_path, SOURCE)
    for word, env in [("a", {"RANKWISE_WORD": "a"}), ("", {})]:
        (case,) = driver.run_pytest(tmp_path, name, "-Werror", env=env).cases.values()
        assert case.outcome == "passed", case.text
        # The templates are the trunk, the root and the module's.
        assert case.properties == {"warm": "True", "templates": "3", "word": word}


def test_a_variable_that_an_import_may_read_gets_a_new_interpreter(tmp_path):
    driver.write(tmp_path, SOURCE)
    usual = driver.environment(tmp_path)
    assert warm.suits(tmp_path, usual | {"RANKWISE_SEED": "1"}, usual)
    assert not warm.suits(tmp_path, usual | {"TORCH_LOGS": "all"}, usual)
