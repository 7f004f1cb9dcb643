"""Tells a launch, which may come from any code at all, whether pytest is running a test."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise._frontends.runner import Runner

runner: Callable[[], "Runner"] | None = None  # set by the plugin around each test
fixture = ""  # the name of the fixture that pytest is setting up, if it is
