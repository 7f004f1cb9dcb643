"""Finding and containing flaky tests: schedules, searches and quarantine, without pytest."""
