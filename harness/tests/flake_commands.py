"""Runs the `rankwise` command in a folder, as a user would."""

import subprocess
import sys

import driver


def rankwise(folder, *arguments, env=None):
    done = subprocess.run(
        [sys.executable, "-m", "rankwise", *map(str, arguments)],
        cwd=folder,
        env=driver.environment(folder, **(env or {})),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    return driver.Run(done.returncode, done.stdout, {})
