"""Tools for flaky tests: repeats, retries, quarantine, and the runs behind `hunt` and `bisect`."""
