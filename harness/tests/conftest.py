import signal

import pytest

# A shell starts background jobs with SIGINT ignored, and every child would inherit that. The tests
# of Ctrl-C need children that can be interrupted.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """A file keeps to one worker for its fixtures, and the Bazel tests to one for their server."""
    for item in items:
        group = "bazel" if item.path.parent.name == "bazel" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
