"""Test functions that run on ranks, in the parent."""

import functools
import itertools
import unittest
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pytest

from rankwise._events.commands import Call
from rankwise._events.injection import EACH, PlannedFault
from rankwise._frontends import planning
from rankwise._frontends.decorators import Comms, mark_of
from rankwise._frontends.runner import AtEnd
from rankwise._plugin import examples, marks, outside_fixtures
from rankwise._plugin.runner import PytestRunner
from rankwise._settings import UsageError
from rankwise._supervisor import environment
from rankwise._supervisor.plan import Outcome, Plan

__tracebackhide__ = True
JOBS = "rankwise._plugin.in_rank.function_jobs"


def send_to_ranks(item: Any, wanted: marks.Ranks, runner: PytestRunner) -> None:
    examples.hide(item)
    item.setup = functools.partial(outside_fixtures.evaluate, item)
    item.runtest = functools.partial(_run, item, wanted, runner)


def run_plan(plan: Plan, runner: PytestRunner, at_end: AtEnd) -> Outcome:
    outcome = runner.run(plan, at_end)
    _settle(plan, outcome, runner)
    return outcome


def _settle(plan: Plan, outcome: Outcome, runner: PytestRunner) -> None:
    try:
        runner.settle(plan.name, outcome)
    except unittest.SkipTest as skip:
        raise pytest.skip.Exception(str(skip), _use_item_location=True) from None


def _run_stages(plans: Iterable[Plan], runner: PytestRunner, at_end: AtEnd) -> Outcome:
    first, *rest = plans
    outcome = run_plan(first, runner, at_end)
    for plan in rest:
        outcome = run_plan(plan.after(outcome), runner, at_end)
    return outcome


def _stages(item: pytest.Function, wanted: marks.Ranks, runner: PytestRunner) -> list[Plan]:
    """The plans of one run of the test, which has a tmp_path of its own."""
    sizes = [marks.size_of(item, wanted), *filter(None, [wanted.then])]
    folder = outside_fixtures.take_tmp_path(item)
    if folder is None and "tmp_path" in item.fixturenames:
        factory: pytest.TempPathFactory = item.config._tmp_path_factory  # type: ignore[attr-defined]
        folder = str(factory.mktemp("".join(c if c.isalnum() else "_" for c in item.name[:30])))
    given = {"folder": folder, "fixtures": outside_fixtures.store(item, runner.session)}
    plans = [runner.as_marked(_plan(item, wanted, size, i, given)) for i, size in enumerate(sizes)]
    if wanted.then:
        expectation = replace(plans[0].expectation, last_stage=False, has_next_stage=True)
        plans[0] = replace(plans[0], expectation=expectation)
        plans[1] = replace(plans[1], nodes=wanted.then_nodes or plans[1].nodes)
    return plans


def _at_point(plan: Plan, nth: int) -> Plan:
    expectation = plan.expectation
    faults = tuple(replace(f, nth=nth) if f.nth == EACH else f for f in expectation.faults)
    return replace(plan, expectation=replace(expectation, faults=faults))


def _run_for_each(
    item: pytest.Function, wanted: marks.Ranks, runner: PytestRunner, each: PlannedFault
) -> None:
    """Until the fault has had every point. A first run that it misses is a failure like any."""
    for nth in itertools.count(1):
        outcome = None
        for plan in (_not_last(_at_point(stage, nth)) for stage in _stages(item, wanted, runner)):
            outcome = runner.run(plan.after(outcome) if outcome else plan, item.addfinalizer)
            causes = outcome.verdict.causes
            if nth > 1 and causes and causes[0].unfired == replace(each, nth=nth):
                return
            _settle(plan, outcome, runner)


def _run(item: pytest.Function, wanted: marks.Ranks, runner: PytestRunner) -> None:
    plans = _stages(item, wanted, runner)
    module = item.getparent(pytest.Module) or item.session
    each = [fault for fault in plans[0].expectation.faults if fault.nth == EACH]
    if each and (len(each) > 1 or examples.test_of(item)):
        raise UsageError(f"{item.name}: nth={EACH!r} is for one fault, and not beside Hypothesis")
    if not each and examples.test_of(item) is None:
        _run_stages(plans, runner, module.addfinalizer)
        return

    def try_example(path: str) -> None:
        given = [
            replace(plan, job=Call(plan.job.entry, {**plan.job.arguments, "example": path}))
            for plan in map(_not_last, plans)
        ]
        if wanted.continuous or wanted.then:
            _run_stages(given, runner, module.addfinalizer)
        else:  # as without ranks, the examples of one test share its processes
            run_plan(replace(given[0], shares=item, keeps_state=True), runner, item.addfinalizer)

    if each:
        _run_for_each(item, wanted, runner, each[0])
    else:
        examples.search(item, runner.session.scratch_path("example"), try_example)
    if (known := plans[-1].expectation.failure) and known.required:
        pytest.fail(f"every example passed, but failure is expected: {known.reason}", pytrace=False)


def _not_last(plan: Plan) -> Plan:
    return replace(plan, expectation=replace(plan.expectation, last_stage=False))


def _plan(
    item: pytest.Function, wanted: marks.Ranks, size: int, stage: int, given: dict[str, Any]
) -> Plan:
    body = examples.test_of(item) or item.obj
    decorated = mark_of("comms", body, item.cls) or Comms()
    rpc, backend = wanted.rpc or decorated.rpc, wanted.backend or decorated.backend
    group = {"init": wanted.init, "rpc": rpc, "backend": backend}
    plan = planning.plan(
        item.nodeid,
        Call(f"{JOBS}:load", {"paths": (str(item.path),)}),
        Call(f"{JOBS}:run", {"key": marks.key(item), "stage": stage, **given, **group}),
        body,
        item.instance,
        size=size,
        device=planning.hardware_of(item.instance),
        shares=(item.path, size, marks.setting(item, "nodes"), *group.values())
        if wanted.continuous
        else None,
        mpi=backend == "mpi",
    )
    if wanted.init:
        return plan
    variables = {**plan.context.environment, **environment.of_elastic(size)}
    context = replace(plan.context, environment=variables)
    return replace(plan, context=context, keeps_state=True)  # such as the group that it makes
