"""Tests that are methods of a unittest class: the base classes, and how a rank runs a method."""
