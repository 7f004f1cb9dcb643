"""Tests that were written for PyTorch's own bases and launchers, and run here unchanged."""
