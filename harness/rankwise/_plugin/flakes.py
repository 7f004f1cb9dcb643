"""pytest options for flaky tests."""

import pytest

SCHEDULE = pytest.StashKey[str]()  # the running test's delays as JSON; absent if there are none
