"""Tensor-aware equality assertions. Importing them does not import torch."""

from rankwise._assertions.walk import Message, assert_equal, assert_not_equal

__all__ = ["Message", "assert_equal", "assert_not_equal"]
