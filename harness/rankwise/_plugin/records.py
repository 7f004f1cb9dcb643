"""pytest options for run records and repro bundles."""
