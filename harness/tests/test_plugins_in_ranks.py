"""A plugin that judges a test by what it did in its own process is asked in each rank."""

import pytest

from harness.tests import driver

PLUGIN = """
    import pytest

    complaints = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call():
        yield
        assert not complaints, complaints
"""
SOURCE = """
    import rankwise, {name} as plugin

    class Test(rankwise.MultiProcessTestCase):
        world_size = 1

        def test_it(self):
            plugin.complaints.append("seen in a rank")
"""


@pytest.mark.parametrize("name", ["pytest_check_more", "hypothesis_more"])
def test_a_name_like_that_of_a_quiet_plugin_excuses_nothing(tmp_path, name):
    driver.write(tmp_path, PLUGIN, f"{name}.py")
    run = driver.run_pytest(tmp_path, "-p", name, driver.write(tmp_path, SOURCE.format(name=name)))
    driver.assert_verdict(run, "Test.test_it", "failed: seen in a rank")
