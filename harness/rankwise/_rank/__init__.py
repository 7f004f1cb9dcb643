"""Runs inside a rank: the test, collective tracing and the state guard."""
