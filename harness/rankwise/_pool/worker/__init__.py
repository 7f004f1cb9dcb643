"""A worker: it takes actions from the server, and runs each in a sandbox on its own devices."""
