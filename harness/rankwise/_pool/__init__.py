"""A Remote Execution cluster: BuildGrid schedules, buildbox stores and sandboxes.

The modules here run in the user's Python. Those of `server` and `worker` run in the locked `pool`
environment, which `programs` installs and `enter` starts them in.
"""
