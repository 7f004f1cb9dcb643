"""The test runner behind `distributed_suite`: pytest, speaking Bazel's test protocol.

The runner is two processes. One runs pytest and writes a run record (`session`, `plugin`,
`selection`). Its parent runs no test code, so it can still judge the record and write the XML
after a crash, an early exit, or a hang that holds the GIL (`monitor`, `verdict`, `junit`). The
parent also cuts secrets from what pytest prints (`log`).
"""
