"""Watches a template import a test file, to learn whether its forks equal new interpreters."""
