"""pytest options for run records and repro bundles."""

import pytest

# Whether a failure leaves a bundle. Absent means yes, wherever there is a folder for bundles.
BUNDLING = pytest.StashKey[bool]()
BUNDLE = "rankwise_bundle"  # the user property that holds a bundle's path
