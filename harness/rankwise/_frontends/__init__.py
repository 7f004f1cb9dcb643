"""The ways to describe a test: base classes, launchers and adoption, and what they all share."""
