"""Pairs up the calls in the ranks' operation logs, and finds where they disagree."""
