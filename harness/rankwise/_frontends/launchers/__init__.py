"""Tests that start their own ranks: `spawn`, and scripts as torchrun would run them."""
