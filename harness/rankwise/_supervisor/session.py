"""The one place that runs a test: it picks the ranks, keeps those that are shared, and ends all."""

import contextlib
import functools
import shutil
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from rankwise import _hardware, _simulator
from rankwise._diagnosis.symptoms import only
from rankwise._events.commands import Call, Context
from rankwise._events.findings import Checked, CheckFinding
from rankwise._events.injection import EACH, Injected
from rankwise._events.layout import NodeLayout
from rankwise._events.reports import Exited
from rankwise._launch import child
from rankwise._launch.nodes.cluster import disk_of
from rankwise._launch.process import Launcher, Recipe
from rankwise._launch.registry import ProcessRegistry
from rankwise._oplog.operation_log import UNCHECKED
from rankwise._settings import Settings, UsageError, option, require_even
from rankwise._simulator import dry
from rankwise._supervisor import environment
from rankwise._supervisor.attempt import Attempt
from rankwise._supervisor.hosts.choice import HostChooser, uses_srun
from rankwise._supervisor.observer import Observer
from rankwise._supervisor.placement import Placement
from rankwise._supervisor.plan import Outcome, Plan
from rankwise._supervisor.rank_set import Extension, RankSet

if TYPE_CHECKING:
    from rankwise._supervisor.hosts.client import Hosts

_MAIN = "rankwise._rank.main"
_PREPARE = Call(f"{_MAIN}:prepare")


class Session:
    def __init__(self, observer: Observer, base: tuple[Call, ...]) -> None:
        """`base` is what the runner's half in the ranks needs every template to import."""
        self.extensions: list[Extension] = []
        self._observer, self._base = observer, base
        self._registry: ProcessRegistry | None = None
        self._shared: dict[Hashable, RankSet] = {}
        self._chooser = HostChooser()

    def run(
        self, plan: Plan, observer: Observer | None = None, after: Outcome | None = None
    ) -> Outcome:
        """Run a test, with its restarts. Any thread may call this.

        `observer` stands in for the session's own. `after` is the outcome of the stage before.
        """
        observer, keeper = observer or self._observer, self._processes().keeper
        context, disks = keeper.with_short_tmpdir(plan.context), plan.options.disks
        may_restart = plan.expectation.faults or plan.options.restarts_any_failure
        if not (may_restart and plan.expectation.restarts_left):
            return self._run_once(Attempt.first(plan, context, disks, after), observer)
        own = keeper.path("disks")
        try:
            return self._with_restarts(Attempt.first(plan, context, disks or own, after), observer)
        finally:
            shutil.rmtree(own, ignore_errors=True)

    def _with_restarts(self, attempt: Attempt, observer: Observer) -> Outcome:
        hazards: tuple[CheckFinding, ...] = ()
        options, disks = attempt.plan.options, str(attempt.disks)
        unchecked: list[Checked] = []  # what escaped the checks before a restart
        while True:
            outcome = self._run_once(attempt, observer)
            verdict, left = outcome.verdict, attempt.expectation.restarts_left
            hazards += verdict.hazards
            # torchrun restarts for a rank that ends badly. It would not have seen a deadlock.
            ended_badly = (
                options.restarts_any_failure and verdict.causes and outcome.first_bad_end()
            )
            is_over = outcome.interrupted or any(end.lost for end in only(Exited, outcome.events))
            if not left or is_over or not (verdict.crashed or ended_badly):
                events = (*unchecked, *outcome.events)
                return replace(outcome, verdict=replace(verdict, hazards=hazards), events=events)
            for each in only(Checked, outcome.events):
                unchecked.append(Checked(tuple(f for f in each.findings if f.name == UNCHECKED)))
            if options.restarts_any_failure:
                why = verdict.causes[0].summary if ended_badly else outcome.injected[-1]
                self._observer.notify(f"{why}\nrankwise: restarting the ranks")
            for injected in only(Injected, outcome.events):
                if injected.lost and injected.fault.node is not None:  # its replacement is empty
                    shutil.rmtree(disk_of(disks, injected.fault.node), ignore_errors=True)
            attempt = attempt.restarted(outcome)
            if options.before_restart is not None:
                options.before_restart()

    def _run_once(self, attempt: Attempt, observer: Observer) -> Outcome:
        _require_fit(attempt)
        plan, registry = attempt.plan, self._processes()
        # A test that ends its own processes would end those of the tests after it.
        key = None if plan.expectation.exit or plan.expectation.faults else plan.shares
        ranks = self._shared.get(key)
        if ranks is not None and not ranks.suits(plan):
            ending = self.release(key)
            if ending is not None and ending.verdict.outcome == "failed":
                return ending
            ranks = None
        with registry.turn, contextlib.ExitStack() as afterwards:
            if ranks is None:
                hosts = None if child.loading else self._chooser.choose(plan, registry.tell_once)
                if hosts is None:
                    _require_hardware(plan)
                launcher = self._on(hosts, plan) if hosts else self._launcher(plan, afterwards)
                placement = Placement(attempt, hosts)
                ranks = RankSet(attempt, key is not None, registry, launcher, placement)
                if key is not None:
                    self._shared[key] = ranks
            return ranks.run(attempt, observer, self.extensions)

    def release(self, shares: Hashable) -> Outcome | None:
        """End the ranks that tests have shared, if any are left. How they end has a verdict too."""
        ranks = self._shared.pop(shares, None)
        if ranks is None or self._registry is None:
            return None
        with self._registry.turn:
            return ranks.close(self._observer, self.extensions)

    @property
    def waited_for_templates(self) -> float:
        return self._registry.keeper.waited if self._registry else 0.0

    def scratch_path(self, kind: str) -> str:
        """An unused name in a folder that goes with the session."""
        return self._processes().keeper.path(kind)

    def roots(self, settings: Settings) -> list[tuple[Recipe, Context]]:
        """What the templates that hold torch for most tests are made from."""
        if settings.start_method != "fork" or settings.dry_run:
            return []
        context = self._processes().keeper.with_short_tmpdir(Context.capture())
        recipe = self._recipe(Call(""), settings.device, settings)
        seeds = dict.fromkeys(environment.hash_seeds(settings, context, 2))
        return [(recipe, environment.with_hash_seed(context, seed)) for seed in seeds]

    def warm_up(self, settings: Settings) -> None:
        """Start importing torch for the ranks, without waiting for it."""
        for recipe, context in self.roots(settings):
            self._processes().root(recipe, context)

    def start_early(self, module: Call, size: int, settings: Settings) -> None:
        """Start importing `module` for ranks with torchrun's variables, without waiting for it."""
        registry, layout = self._processes(), NodeLayout(size)
        parent = registry.keeper.with_short_tmpdir(Context.capture())
        contexts: dict[int, Context] = {}  # the first rank of each hash seed
        for rank, seed in enumerate(environment.hash_seeds(settings, parent, size)):
            variables = {**parent.environment, **environment.of_rank(rank, layout)}
            context = environment.with_hash_seed(replace(parent, environment=variables), seed)
            contexts.setdefault(seed, context)
        launcher = registry.launcher(self._recipe(module, settings.device, settings), fresh=False)
        launcher.start_early(list(contexts.values()))

    def borrow(self, registry: ProcessRegistry, setup: Call) -> None:
        """Use the warm processes of the process that this one was forked from.

        Every template and fresh rank calls `setup` before it imports a test.
        """
        self.close()
        self._base = (setup, *self._base)
        registry.borrow(self._observer.notify)
        self._registry = registry

    def close(self) -> None:
        self._shared.clear()
        self._chooser.close()
        if self._registry is not None:
            self._registry.close()
        self._registry = None

    def _processes(self) -> ProcessRegistry:
        if self._registry is None or not self._registry.usable:
            self.close()
            self._registry = ProcessRegistry(self._observer.notify)
        return self._registry

    def _recipe(self, module: Call, device: str, settings: Settings) -> Recipe:
        base = (_PREPARE, *self._base)
        # A test that asks for the CPU still finds the run's devices on its machine.
        accelerator = settings.device if device == "cpu" else device
        if settings.simulates(accelerator):
            base = (_simulation(accelerator, settings), *base)
        if settings.dry_run:
            base = (*base, Call("rankwise._dry_run.in_rank:prepare"))
        load = Call(f"{_MAIN}:load", {"module": module, "device": accelerator})
        serve, defaults = Call(f"{_MAIN}:serve"), environment.for_imports(accelerator)
        return Recipe(base, load, serve, defaults, uses_roots=not settings.dry_run)

    def _launcher(self, plan: Plan, afterwards: contextlib.ExitStack) -> Launcher:
        if child.loading:
            raise UsageError(
                "importing the test file runs its tests: put unittest.main() under "
                '`if __name__ == "__main__":`'
            )
        settings = plan.settings
        recipe = self._recipe(plan.module, plan.device, settings)
        if plan.nodes > 1 and not settings.dry_run:
            self._processes().node_server()  # first, as a new one outdates the launchers
            recipe = replace(recipe, ranks_per_node=plan.layout.per_node)
        if plan.options.forks_runner:
            from rankwise._launch.runner_fork import RunnerFork

            recipe = replace(recipe, base=(_PREPARE,))
            forked = RunnerFork(self._processes().keeper, recipe)
            return afterwards.enter_context(contextlib.closing(forked))
        fresh = settings.start_method == "fresh"
        if not (plan.options.mpi or settings.launcher == "mpi"):
            return self._processes().launcher(recipe, fresh)
        from rankwise._launch.mpi import MPILauncher
        from rankwise._launch.mpi.job import find_command

        command = find_command(settings.mpiexec, plan.context)
        return MPILauncher(self._processes(), recipe, command, fresh)

    def _on(self, hosts: "Hosts", plan: Plan) -> Launcher:
        from rankwise._launch.mpi import MPILauncher
        from rankwise._launch.mpi.job import find_command
        from rankwise._supervisor.hosts.client import HostLauncher
        from rankwise._supervisor.hosts.srun_mpi import SrunJob

        registry, settings = self._processes(), plan.settings
        needs = plan.device, plan.options.devices or plan.layout.per_node
        launchers = functools.partial(HostLauncher, hosts, registry, needs)
        recipe = self._recipe(plan.module, plan.device, settings)
        recipe = replace(recipe, base=(*recipe.base, Call("rankwise._rank.across_hosts:install")))
        fresh = settings.start_method == "fresh"
        if not uses_srun(plan.options.mpi, settings):
            return launchers(recipe, fresh)
        command, job = (
            find_command(settings.mpiexec, plan.context),
            functools.partial(SrunJob, hosts),
        )
        return MPILauncher(registry, recipe, command, fresh, (launchers, job))


def simulate_here(settings: Settings) -> None:
    """Give the runner's own process the devices that its ranks will have."""
    if settings.simulates(settings.device) and not child.loading:
        _simulation(settings.device, settings)()
        _simulator.share_cards_with_children()


def _simulation(device: str, settings: Settings) -> Call:
    """The step that gives a process its simulated devices."""
    hardware = _hardware.named(device)
    if not hardware.can_simulate:
        kinds = " and ".join(kind.name for kind in _hardware.kinds() if kind.can_simulate)
        raise UsageError(f"{device} cannot be simulated, only {kinds}: drop {option('simulate')}")
    if settings.dry_run:
        dry.require_driver()
    arguments = {
        "device_type": hardware.device_type,
        "devices": settings.simulated_devices,
        "memory": settings.simulated_memory,
        "card": settings.simulated_card,
    }
    return Call("rankwise._simulator:install", arguments)


def _require_fit(attempt: Attempt) -> None:
    plan, faults = attempt.plan, attempt.expectation.due
    require_even(plan.size, plan.nodes)
    simulates_nodes = plan.nodes > 1 and not uses_srun(plan.options.mpi, plan.settings)
    if (plan.options.mpi or plan.settings.launcher == "mpi") and (faults or simulates_nodes):
        raise UsageError(
            "MPI ranks cannot have simulated nodes or planned faults, since MPI places its own "
            "ranks and ends them all with one: use gloo or a simulated device, or nodes=1"
        )
    for fault in faults:
        if fault.nth == EACH:
            raise UsageError(f"{fault!r}: only a test function with a ranks mark can run for each")
        if misfit := fault.misfit(plan.layout):
            raise UsageError(f"{fault!r} cannot happen: {misfit}")


def _require_hardware(plan: Plan) -> None:
    settings, hardware = plan.settings, _hardware.named(plan.device)
    need = plan.options.devices * plan.nodes if plan.options.devices else plan.size
    if settings.max_world_size is not None and need > settings.max_world_size:
        raise UsageError(
            f"the test needs {plan.size} ranks, but its target reserved {settings.max_world_size} "
            "devices: raise world_size in its distributed_suite"
        )
    if not settings.simulates(plan.device):
        _hardware.prove(hardware, need)
    elif (each := need // plan.nodes) > settings.simulated_devices:
        raise _hardware.MissingHardware(
            f"{plan.device}: needs {each} devices, and {settings.simulated_devices} are "
            f"simulated. Ask for more with {option('simulated_devices')}={each}."
        )
