#!/usr/bin/env bash
# Stands in for a test target that cannot run, as when this machine lacks its hardware.
message=%%message%%
printf '%s\n' "$message" >&2
printf 'rankwise\n%s\n' "$message" >"${TEST_INFRASTRUCTURE_FAILURE_FILE:-/dev/null}"
: >"${TEST_SHARD_STATUS_FILE:-/dev/null}"
exit 1
