"""Finding and containing flaky tests: delays, searches and the quarantine file, without pytest."""
