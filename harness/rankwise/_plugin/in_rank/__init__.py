"""The part of the plugin that runs in templates and ranks, where pytest runs a test for real."""
