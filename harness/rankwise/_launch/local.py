"""Ranks on this machine: forked from templates or, where that is unsafe, fresh interpreters.

Each rank has a context of its own. Ranks share a template as far as its imports could not tell
their contexts apart: usually there is one for each hash seed.
"""

import os
from collections.abc import Collection, Sequence
from typing import Protocol

from rankwise._events import wire
from rankwise._events.commands import Context
from rankwise._launch.child import Load
from rankwise._launch.client import Keeper
from rankwise._launch.importing.imports import EVERY_VARIABLE, NODE
from rankwise._launch.process import Process, Recipe, Waiter
from rankwise._launch.templates import Template, interpreter, same_imports

_KEPT_GENERATIONS = 3  # a test that changes a variable is often followed by one that does not


class Shared(Protocol):
    """What the launchers of one session have in common."""

    keeper: Keeper
    imported: dict[str, None]  # what ranks have imported lazily, in order

    def root(self, recipe: Recipe, context: Context) -> Template:
        """A root template for `context`. It may still be importing, and turn out not to fit."""

    def warm_root(self, recipe: Recipe, context: Context, wait: Waiter) -> Template: ...

    def tell_once(self, text: str) -> None: ...


class LocalLauncher:
    """Starts the ranks of one test module. It keeps idle spares, so the next test need not wait."""

    def __init__(self, shared: Shared, recipe: Recipe, fresh: bool) -> None:
        self.recipe = recipe
        self.fresh = fresh
        self.labels: dict[str, str] = {}
        self.templates: dict[Template, int] = {}  # each with the generation that last used it
        self._shared = shared
        self._generation = 0
        self._forks = not fresh
        self._preloads = recipe.uses_roots
        self._single_use = False  # what a template that is still importing will probably be
        # Where no template has shown what the imports read, any change counts.
        self._variables: set[str] = {EVERY_VARIABLE, NODE} if fresh else set()
        self._contexts: Sequence[Context] = ()
        self._spares: list[Process] = []
        self._started: list[Process] = []

    @property
    def in_use(self) -> bool:
        return any(not process.channel.ended for process in self._started)

    def start(self, contexts: Sequence[Context], wait: Waiter) -> list[Process]:
        self._tidy_up()
        ranks = self._take_spares(contexts)
        missing = [rank for rank in range(len(contexts)) if rank not in ranks]
        try:
            templates = self._ready_templates([contexts[rank] for rank in missing], wait)
        except BaseException:
            self._spares += ranks.values()
            raise
        for index, rank in enumerate(missing):
            template = templates[index] if templates else None
            ranks[rank] = template.fork_rank() if template else self._execute(contexts[rank])
        self._contexts = contexts
        self._started += ranks.values()
        used = {process.server for process in ranks.values()}
        self.templates |= {each: self._generation for each in self.templates if each in used}
        return [ranks[rank] for rank in range(len(contexts))]

    def start_early(self, contexts: Sequence[Context]) -> None:
        """Start a template for each context, while the runner still does the same imports."""
        for context in contexts:
            template = Template(self._shared.keeper, None, self.recipe, context, is_root=False)
            template.is_early = True
            self.templates[template] = self._generation

    def prepare(self, imported: Collection[str] = ()) -> None:
        self._shared.imported.update(dict.fromkeys(imported))
        if NODE in self._variables and self.recipe.ranks_per_node:
            return  # their nodes do not exist yet
        usable = [template for template in self.templates if not template.spent]
        if self._preloads and any([template.preload(imported) for template in usable]):  # noqa: C419
            self.drop_spares()
            return
        spares = self._take_spares(self._contexts)
        self._spares += spares.values()
        for rank, context in enumerate(self._contexts):
            if rank in spares:
                continue
            if not self._forks:
                self._spares.append(self._execute(context))
            elif (template := self._find(context, ())) and template.is_ready:
                self._spares.append(template.fork_rank())

    def _take_spares(self, contexts: Sequence[Context]) -> dict[int, Process]:
        taken = {}
        for rank, context in enumerate(contexts):
            for spare in self._spares:
                if same_imports(spare.context, context, self._variables):
                    taken[rank] = spare
                    self._spares.remove(spare)
                    break
        if len(taken) < len(contexts):
            self.drop_spares()  # the rest were made for another environment
        return taken

    def _find(self, context: Context, taken: Collection[Template]) -> Template | None:
        for template in self.templates:
            single_use = template.single_use if template.loaded else self._single_use
            if template.spent or (single_use and template in taken):
                continue
            if same_imports(template.caught_up(context), context, self._variables):
                return template
        return None

    def _ready_templates(self, contexts: Sequence[Context], wait: Waiter) -> list[Template]:
        """A template for each context; none if ranks cannot be forked.

        Each piece of news from a template can show that it suits fewer ranks than was hoped.
        """
        known = set(self.templates)
        while self._forks:
            chosen: list[Template] = []
            for context in contexts:
                found = self._find(context, chosen)
                if not found and self._preloads:
                    for each in contexts[len(chosen) :]:  # so that the roots import side by side
                        self._shared.root(self.recipe, each)
                chosen.append(found or self._new_template(context, wait))
            unready = next((template for template in chosen if not template.is_ready), None)
            if unready is None:
                self._generation += not known.issuperset(chosen)
                return chosen
            self._hear(unready, wait)
        return []

    def _hear(self, template: Template, wait: Waiter) -> None:
        template.await_news(wait)
        self._variables |= template.variables
        if template.is_early and template.spent:
            self._tidy_up()
        elif template.why_unsafe is not None:
            self._avoid(template.why_unsafe, preloaded=bool(template.preloaded))
        elif template.loaded:
            self._shared.imported.update(dict.fromkeys(template.imported))
            self._single_use = template.single_use
            if template.made is not None:
                self._shared.tell_once(
                    f"rankwise: each rank imports the test file itself, because {template.made}"
                )

    def _avoid(self, why_unsafe: str, preloaded: bool) -> None:
        """A template is unsafe to fork. Try again without our preloads, and then stop forking."""
        for template in self.templates:
            template.spent = True
        self._tidy_up()
        if preloaded and self._preloads:
            self._preloads = False  # perhaps our own imports did it, not the test's
        else:
            self._forks = False
            self._variables.add(NODE)
            self._shared.tell_once(
                f"rankwise: ranks start as fresh interpreters, because {why_unsafe}"
            )

    def _new_template(self, context: Context, wait: Waiter) -> Template:
        root = self._shared.warm_root(self.recipe, context, wait) if self._preloads else None
        parent = root if root and root.why_unsafe is None else None
        template = Template(self._shared.keeper, parent, self.recipe, context, is_root=False)
        self.templates[template] = self._generation
        return template

    def _execute(self, context: Context) -> Process:
        keeper, recipe = self._shared.keeper, self.recipe
        channel, far = wire.pair()
        stem = keeper.path("rank")
        command = interpreter("fresh_rank()")
        handle = keeper.execute(command, context, f"{stem}.log", [far], recipe.defaults)
        channel.send(Load(context, recipe.base, recipe.module, recipe.serve, os.getpid(), stem))
        return Process(handle, channel, stem, context, keeper)

    def _tidy_up(self) -> None:
        """Let go of dead spares, and of the templates that are dead, spent or long unused."""
        # Ranks that end with no code were taken along by their template, whose news comes later.
        lost = [p.server for p in self._started if p.handle.lost]
        self._started = [process for process in self._started if not process.channel.ended]
        for template, generation in self.templates.items():
            stale = self._generation - generation >= _KEPT_GENERATIONS
            template.spent |= stale or template in lost or not template.alive
        spent = {template for template in self.templates if template.spent}
        for spare in [p for p in self._spares if p.server in spent or p.handle.poll()]:
            self._spares.remove(spare)
            spare.discard()
        # Ending a template would end its ranks.
        unused = spent - {process.server for process in self._started}
        for template in unused:
            template.hang_up()
        for template in unused:
            del self.templates[template]
            template.retire()

    def drop_spares(self) -> None:
        while self._spares:
            self._spares.pop().discard()

    def close(self) -> None:
        self.drop_spares()
        for template in self.templates:
            template.hang_up()
        while self.templates:
            self.templates.popitem()[0].retire()
