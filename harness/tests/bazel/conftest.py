import pytest
from workspaces import Workspace


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """One Bazel server serves every test here."""
    workspace = Workspace(tmp_path_factory.mktemp("bazel"))
    yield workspace
    workspace.bazel("clean", "--expunge")
