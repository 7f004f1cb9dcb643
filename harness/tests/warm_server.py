"""A process that has imported torch, and whose forks stand in for `python -m MODULE`.

A run with ranks imports torch three times: in the runner, and in the root template of each hash
seed. This process pays for all three once. The runner is a fork of it, and each root is a fork of
one of its two "trunks", which are templates that hold nothing but libraries. Everything that
rankwise itself does to a runner or a root still happens in each run. `warm.py` is the client.
"""

import gc
import importlib
import os
import runpy
import select
import sys
import tempfile
from dataclasses import replace
from multiprocessing.connection import Connection
from unittest import mock

import rankwise
from rankwise import _settings
from rankwise._events.commands import Call, Context
from rankwise._launch import registry, templates, tree
from rankwise._launch.client import Keeper
from rankwise._launch.process import Recipe
from rankwise._supervisor import environment

# Not torch._dynamo: it remembers functions of torch, which rankwise must get to replace first.
LIBRARIES = ("torch", "sympy", "pytest")


def start_trunks():
    keeper = Keeper()
    imports = tuple(Call("importlib:import_module", {"name": name}) for name in LIBRARIES)
    recipe = Recipe(imports, Call(""), Call(""), environment.for_imports("cpu"))
    seeds = environment.derived_hash_seeds(_settings.Settings(), 2)
    contexts = [environment.with_hash_seed(Context.capture(), seed) for seed in seeds]
    return [templates.Template(keeper, None, recipe, each, is_root=True) for each in contexts]


def fork_roots_from(trunks):
    """Makes each root that a trunk fits a fork of that trunk, and not a new interpreter."""
    load = templates.Load

    def template(keeper, parent, recipe, context, is_root):
        trunk = next((each for each in trunks if each.fits(context)), None)
        if trunk is None:
            return templates.Template(keeper, parent, recipe, context, is_root)

        def load_as_a_root(*fields):
            # rankwise expects a fork to have inherited these steps and variables.
            message = load(*fields)
            defaults = {n: v for n, v in recipe.defaults.items() if n not in context.environment}
            news = replace(message.context, environment={**message.context.environment, **defaults})
            return replace(message, base=recipe.base, context=news)

        with mock.patch.object(templates, "Load", load_as_a_root):
            return templates.Template(keeper, trunk, recipe, context, is_root)

    registry.Template = template


def become(module, arguments, folder, variables, log):
    """Does what a new interpreter would do for `python -m module`."""
    tree.die_with_parent()
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.path[0] = os.getcwd()
    sys.argv[1:] = arguments
    sys.orig_argv = [sys.executable, "-m", module, *arguments]
    # Without these words, pytest warns that it comes too late to rewrite rankwise's assertions.
    rankwise.__doc__ += " PYTEST_DONT_REWRITE"
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def serve(client):
    trunks = start_trunks()
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for trunk in trunks:
        while not trunk.loaded:
            trunk.await_news(lambda source, _: select.select([source], [], []))
        assert trunk.why_unsafe is None, trunk.why_unsafe
    while True:
        request = client.recv()
        if (pid := os.fork()) == 0:
            client.close()
            fork_roots_from(trunks)
            return become(*request)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        for trunk in trunks:
            trunk.sweep()
        client.send(code)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
