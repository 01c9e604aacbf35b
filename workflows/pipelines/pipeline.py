"""Pipelines as users declare them: a source, and the stages that its items pass through."""

import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, cast, overload

from regrow.actors.ambient import recorder
from regrow.actors.context import Context, spawn
from regrow.actors.directory import Directory
from regrow.actors.policies import Budget
from regrow.actors.settings import check_name, overrides
from regrow.actors.units import (
    Duration,
    check_choice,
    check_options,
    check_type,
    positive_seconds,
    whole,
)
from regrow.storage.errors import DefinitionError
from regrow.supervision.specs import check_size
from regrow.workflows.pipelines.runner import PipelineLayout, PipelineRunner, Stage, StageStats
from regrow.workflows.specs import Retry

_T_co = TypeVar("_T_co", covariant=True)
_R = TypeVar("_R")


class StageOptions(TypedDict, total=False):
    name: str
    concurrency: int
    retry: Retry
    budget: Budget


class Pipeline(Generic[_T_co]):
    """Items from `source` pass through stages, in memory. Nothing of it outlives the process.

    Each stage has supervised workers, and a queue of `queue` items before it. A full queue holds
    up the stage before, and at last the source, which may therefore be endless. With `ordered`,
    items leave each stage in the order in which they came.

    An item that a stage rejects or gives up on becomes a dead letter. With `errors="raise"` it
    also ends the pipeline, and `run` raises the `Rejected`, or `StepFailed`.
    """

    def __init__(
        self,
        name: str,
        source: Iterable[_T_co] | AsyncIterable[_T_co],
        *,
        ordered: bool = False,
        queue: int = 64,
        errors: Literal["skip", "raise"] = "skip",
    ) -> None:
        owner = f"Pipeline {name!r}"
        check_name(name, "A Pipeline")
        check_choice(errors, f"The `errors` of {owner}", ("skip", "raise"))
        if not isinstance(source, Iterable | AsyncIterable):
            raise DefinitionError(
                f"The source of {owner} is {source!r}. Give an iterable or an async iterable."
            )
        size = whole(queue, f"The queue of {owner}")
        self._layout = PipelineLayout(name, source, ordered, size, errors == "raise", ())
        self._stats: dict[str, StageStats] = {}

    @overload
    def map(
        self, work: Callable[[_T_co], Awaitable[_R]], **options: Unpack[StageOptions]
    ) -> "Pipeline[_R]": ...
    @overload
    def map(
        self, work: Callable[[_T_co], _R], **options: Unpack[StageOptions]
    ) -> "Pipeline[_R]": ...
    def map(self, work: Callable[[Any], Any], **options: Unpack[StageOptions]) -> "Pipeline[Any]":
        """A new pipeline, in which each item is then replaced by `work(item)`.

        - `name`: in `stats` and in the workers' paths; the function's own by default.
        - `concurrency`: how many workers it has; 1 by default.
        - `retry`, `budget`: how often an item is tried, 3 times by default, and the limits on each
          attempt. A plain `def` runs on the event loop too.
        """
        return self._then("map", work, options)

    def filter(
        self, keep: Callable[[_T_co], bool | Awaitable[bool]], **options: Unpack[StageOptions]
    ) -> "Pipeline[_T_co]":
        """A new pipeline, in which only items that `keep` accepts go on. Options as in `map`."""
        return self._then("filter", keep, options)

    def batch(
        self, size: int, *, within: Duration | None = None, name: str | None = None
    ) -> "Pipeline[list[_T_co]]":
        """A new pipeline, in which items go on in lists of `size`.

        A shorter list goes at the end, or `within` this long of its first item.
        """
        wait = None if within is None else positive_seconds(within, "The `within` of a batch")
        stage = Stage("batch", self._name(name, "batch"), size=whole(size, "A batch"), within=wait)
        return self._with(stage)

    async def run(self, host: Directory) -> None:
        """Run it until the source has ended and its last item is through.

        `host` is the runtime, or an actor's `ctx`. The pipeline lives below it, under its name.
        Cancelling this call gives the workers 5 s to finish their items, and drops those queued.
        An error from the source is raised once the items before it are through.
        """
        if recorder.get() is not None:
            raise DefinitionError("A pipeline is not recorded. Run it in a step, with context().")
        if not isinstance(host, Directory):
            raise DefinitionError(f"run() was given {host!r}. Give the runtime, or an actor's ctx.")
        system, layout = host._open_system(), self._layout
        system.check_loop(f"Pipeline {layout.name!r}")
        outcome = system.loop.create_future()
        stats = {stage.name: StageStats() for stage in layout.stages}

        def runner() -> PipelineRunner:
            return PipelineRunner(layout, stats, outcome)

        if isinstance(host, Context):
            ref = await host.spawn(runner, layout.name, restart="temporary")
        else:
            ref = await spawn(system.root, runner, layout.name, {"restart": "temporary"})
        self._stats = stats
        await PipelineRunner.wait_for_end(ref, outcome)

    def stats(self) -> dict[str, StageStats]:
        """The figures of each stage by name, as they stand now or as its last run left them."""
        stages = self._layout.stages
        return {each.name: replace(self._stats.get(each.name, StageStats())) for each in stages}

    def _then(self, kind: Any, work: Callable[[Any], Any], given: StageOptions) -> "Pipeline[Any]":
        check_options(given, "A stage", StageOptions.__annotations__)
        own = getattr(work, "__name__", "")
        name = self._name(given.get("name"), own if own.isidentifier() else kind)
        owner = f"stage {name!r}"
        if not callable(work):
            raise DefinitionError(f"The work of {owner} is {work!r}. Give a function.")
        retry, budget = given.get("retry", Retry()), given.get("budget", Budget())
        check_type(retry, f"The retry of {owner}", Retry)
        overrides(owner, {"budget": budget})
        whole(given.get("concurrency", 1), f"The concurrency of {owner}")
        workers = check_size(given.get("concurrency", 1), owner)
        return self._with(Stage(kind, name, work, workers, retry, budget))

    def _name(self, given: str | None, default: str) -> str:
        taken = [stage.name for stage in self._layout.stages]
        if given is None:
            given = default if default not in taken else f"{default}{len(taken) + 1}"
        check_name(given, "A stage")
        if given in taken:
            raise DefinitionError(f"Pipeline {self._layout.name!r} has two stages named {given!r}.")
        return given

    def _with(self, stage: Stage) -> "Pipeline[Any]":
        longer = copy.copy(self)
        longer._layout = replace(self._layout, stages=(*self._layout.stages, stage))
        longer._stats = {}
        return cast("Pipeline[Any]", longer)
