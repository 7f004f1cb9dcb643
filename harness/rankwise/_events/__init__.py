"""Frozen records of what happened on a rank, and their wire form."""
