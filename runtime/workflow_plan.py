"""The workflows that a runtime was given, and handles on their runs.

A runtime that has no store does without this module, and so without most of the workflow layer.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from regrow.actors.settings import RunOptions
from regrow.runtime.plan import Plan
from regrow.storage.errors import DefinitionError
from regrow.workflows.engine.body_host import workflows_by_name
from regrow.workflows.identity import check_same
from regrow.workflows.run import Run, new_id
from regrow.workflows.run_options import StartOptions
from regrow.workflows.schedules.schedule import Schedule, schedules_by_name
from regrow.workflows.specs import WorkflowSpec, spec_of

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine


def by_name(
    workflows: Iterable[object], schedules: Iterable[Schedule]
) -> tuple[dict[str, WorkflowSpec], dict[str, Schedule]]:
    """The workflows include those of the schedules."""
    timed = schedules_by_name(schedules)
    return workflows_by_name([*workflows, *(each._workflow for each in timed.values())]), timed


def check_known(plan: Plan, spec: WorkflowSpec) -> None:
    if (registered := plan.workflows.get(spec.name)) is not None:
        check_same(registered, spec)
    elif not plan.client or plan.store in (None, ":memory:"):
        raise DefinitionError(
            f"This runtime does not know the workflow {spec.name}."
            f" Pass Runtime(store=..., workflows=[{spec.name}])."
        )


def handle_on(
    workflow: object,
    id: str | None,
    options: RunOptions,
    plan: Plan,
    engine: "Engine | None",
    find_engine: "Callable[[], Engine]",
) -> Run[Any, Any]:
    """`engine` is the present one, if any. The handle calls `find_engine` at each use."""
    check_known(plan, spec := spec_of(workflow))
    if id is None:
        id = new_id(engine)
    return Run(find_engine, spec, id, StartOptions.parse(options) if options else None)
