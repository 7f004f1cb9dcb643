"""rankwise beside PyTorch's own harness, in one run. See docs/performance.md."""
