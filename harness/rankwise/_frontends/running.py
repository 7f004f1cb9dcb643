"""Tells a launch, which may come from any code at all, whether pytest is running a test."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise._frontends.runner import Runner

# Labels for the report of the running test.
ADOPTED = "rankwise_adopted"  # a base class or a launcher of torch's that the test used
NOT_ADOPTED = "rankwise_not_adopted"  # and one that was left to PyTorch

runner: Callable[[], "Runner"] | None = None  # set by the plugin around each test
fixture = ""  # the name of the fixture that pytest is setting up, if it is
