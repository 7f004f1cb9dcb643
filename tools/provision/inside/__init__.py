"""Scripts that run on an environment's own interpreter."""
