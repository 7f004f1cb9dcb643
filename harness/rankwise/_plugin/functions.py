"""Test functions that run on ranks, in the parent."""

import functools
import itertools
import unittest
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import pytest

from rankwise._diagnosis.expectation import Expectation
from rankwise._events.commands import Call, Context
from rankwise._events.injection import EACH, PlannedFault
from rankwise._frontends import planning
from rankwise._frontends.decorators import Comms, mark_of
from rankwise._plugin import examples, marks, outside_fixtures
from rankwise._plugin.runner import PytestRunner
from rankwise._settings import UsageError
from rankwise._supervisor import environment
from rankwise._supervisor.plan import Outcome, Plan, RankOptions

__tracebackhide__ = True
JOBS = "rankwise._plugin.in_rank.function_jobs"


def send_to_ranks(item: Any, wanted: marks.Ranks, runner: PytestRunner) -> None:
    examples.hide(item)
    item.setup = functools.partial(outside_fixtures.evaluate, item)
    item.runtest = functools.partial(_run, item, wanted, runner)


def settle(plan: Plan, outcome: Outcome, runner: PytestRunner) -> None:
    try:
        runner.settle(plan.name, outcome)
    except unittest.SkipTest as skip:
        raise pytest.skip.Exception(str(skip), _use_item_location=True) from None


def _run(item: pytest.Function, wanted: marks.Ranks, runner: PytestRunner) -> None:
    """Run the test once, or for each of Hypothesis's examples, or for each point of a fault."""
    faults = planning.faults_of(_body(item), item.instance, runner.marked())
    each = [fault for fault in faults if fault.nth == EACH]
    has_examples = examples.test_of(item) is not None
    if len(each) + has_examples > 1:
        raise UsageError(f"{item.name}: nth={EACH!r} is for one fault, and not beside Hypothesis")
    if each:
        _run_for_each(item, wanted, runner, each[0])
    elif has_examples:
        try_example = functools.partial(_run_stages, item, wanted, runner, _inputs(item, runner))
        examples.search(item, runner.session.scratch_path("example"), try_example)
    else:
        _run_stages(item, wanted, runner, _inputs(item, runner))
        return
    # No single run of these must fail, so none has said that the known bug is gone.
    if known := planning.known_bug(planning.hardware_of(item.instance), _body(item), item.instance):
        pytest.fail(f"every example passed, but failure is expected: {known.reason}", pytrace=False)


def _run_stages(
    item: pytest.Function,
    wanted: marks.Ranks,
    runner: PytestRunner,
    inputs: dict[str, Any],
    example: str | None = None,
) -> None:
    inputs = inputs if example is None else {**inputs, "example": example}
    holder = (item.getparent(pytest.Module) or item.session) if wanted.continuous else item
    outcome = None
    for stage in range(2 if wanted.then else 1):
        plan = runner.plan(_request(item, wanted, stage, inputs))
        outcome = runner.run(plan, holder.addfinalizer, outcome)
        settle(plan, outcome, runner)


def _run_for_each(
    item: pytest.Function, wanted: marks.Ranks, runner: PytestRunner, each: PlannedFault
) -> None:
    """Run once for each point of the fault. If the fault never fires at all, the test fails."""
    for nth in itertools.count(1):
        inputs, outcome = _inputs(item, runner), None
        for stage in range(2 if wanted.then else 1):
            plan = runner.plan(_request(item, wanted, stage, inputs, nth))
            outcome = runner.run(plan, item.addfinalizer, outcome)
            causes = outcome.verdict.causes
            if nth > 1 and causes and causes[0].unfired == replace(each, nth=nth):
                return
            settle(plan, outcome, runner)


def _body(item: pytest.Function) -> object:
    return examples.test_of(item) or item.obj


def _inputs(item: pytest.Function, runner: PytestRunner) -> dict[str, Any]:
    """What the parent gives the stages of one run of the test, such as a tmp_path of its own."""
    folder = outside_fixtures.take_tmp_path(item)
    if folder is None and "tmp_path" in item.fixturenames:
        factory: pytest.TempPathFactory = item.config._tmp_path_factory  # type: ignore[attr-defined]
        folder = str(factory.mktemp("".join(c if c.isalnum() else "_" for c in item.name[:30])))
    return {"folder": folder, "fixtures": outside_fixtures.store(item, runner.session)}


def _request(
    item: pytest.Function,
    wanted: marks.Ranks,
    stage: int,
    inputs: dict[str, Any],
    nth: int | None = None,
) -> planning.Request:
    size = wanted.then if stage and wanted.then else marks.size_of(item, wanted)
    decorated = mark_of("comms", _body(item), item.cls) or Comms()
    rpc, backend = wanted.rpc or decorated.rpc, wanted.backend or decorated.backend
    group = {"init": wanted.init, "rpc": rpc, "backend": backend}
    goes_on, is_example = bool(wanted.then) and not stage, "example" in inputs
    shares: Hashable | None = None
    if wanted.continuous:
        shares = item.path, size, marks.setting(item, "nodes"), *group.values()
    elif is_example and not wanted.then:
        shares = item  # as without ranks, the examples of one test share its processes
    context = Context.capture()
    if not wanted.init:
        variables = {**context.environment, **environment.of_elastic(size)}
        context = replace(context, environment=variables)
    return planning.Request(
        item.nodeid,
        Call(f"{JOBS}:load", {"paths": (str(item.path),)}),
        Call(f"{JOBS}:run", {"key": marks.key(item), "stage": stage, **inputs, **group}),
        _body(item),
        item.instance,
        size,
        planning.hardware_of(item.instance),
        # With init=False, the group that the test makes is meant to stay.
        RankOptions(mpi=backend == "mpi", keeps_state=shares is item or not wanted.init),
        Expectation(last_stage=not (goes_on or is_example or nth), has_next_stage=goes_on),
        planning.Wishes(nodes=wanted.then_nodes if stage else None),
        shares,
        context,
        nth=nth,
    )
