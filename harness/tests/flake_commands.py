"""Runs the `rankwise` command in a folder, as a user would."""

import driver


def rankwise(folder, *arguments, env=None):
    return driver.Run(*driver.run_module(folder, "rankwise", *arguments, env=env), {})
