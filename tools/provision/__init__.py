"""Installs the locked environments of `third_party/locks` into the user's cache.

This package runs on the host's Python and imports only the standard library, until
`bootstrap` has installed the two installers that it drives: py-rattler and uv.
"""
