"""pytest options for flaky tests."""
