"""Installs locked environments into the user's cache, for the checkout's tools and for pools.

This package runs on the host's Python and imports only the standard library, until
`bootstrap` has installed the two installers that it drives: py-rattler and uv.
"""
