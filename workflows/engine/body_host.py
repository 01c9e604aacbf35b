"""The workflows that a runtime knows, and what their bodies are given to run in."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from regrow.actors.ambient import recorder
from regrow.actors.directory import Directory
from regrow.actors.log import logger
from regrow.storage.codec import Codecs, Signature
from regrow.storage.errors import DefinitionError
from regrow.workflows.engine.recording import Recording
from regrow.workflows.flow import Flow
from regrow.workflows.identity import check_same, is_reloaded
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.request import BODY
from regrow.workflows.specs import StepSpec, WorkflowSpec, spec_of

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine


def workflows_by_name(workflows: Iterable[object]) -> dict[str, WorkflowSpec]:
    found: dict[str, WorkflowSpec] = {}
    waiting = [spec_of(workflow) for workflow in workflows]
    for spec in waiting:
        earlier = found.get(spec.name)
        if earlier is not None and earlier is not spec and not is_reloaded(earlier, spec):
            raise DefinitionError(
                f"Two workflows are named {spec.name!r}: {earlier.origin()} and {spec.origin()}. "
                "Give one its own name: @workflow(name='...')."
            )
        if earlier is None or spec.serial > earlier.serial:
            found[spec.name] = spec
            waiting += spec.nested()
    return found


class EngineBodyHost:
    def __init__(
        self,
        workflows: Mapping[str, WorkflowSpec],
        codecs: Codecs,
        directory: Directory,
        engine: "Callable[[], Engine]",
    ) -> None:
        self.workflows = workflows
        self.codecs = codecs
        self.usable_steps: dict[StepSpec, Signature] = {}
        self._directory = directory
        self._engine = engine

    def knows(self, workflow: WorkflowSpec) -> bool:
        if (registered := self.workflows.get(workflow.name)) is None:
            return False
        try:
            check_same(registered, workflow)
        except DefinitionError as error:
            if (body := BODY.get()) is None:
                raise
            body.loop.refuse("calls a workflow that is not registered", str(error))
        return True

    def check_fit(self, step: StepSpec, within: Iterable[WorkflowSpec]) -> None:
        account = None
        for workflow in within:
            account = self._engine().admission.account(workflow.capacity, account)
        if account is not None:
            account.check(step.demand)

    def usual_seconds(self, step: str) -> float | None:
        try:
            return self._engine().durations.get(step)
        except DefinitionError:  # a dry run has no engine, and starts nothing
            return None

    def enter(self, body: Body) -> Flow:
        recorder.set(Recording(body, self._engine))
        return Flow(body, self._directory)

    def report(self, body: Body, error: BaseException) -> None:
        log = logger("regrow.workflows", run=body.header.id, workflow=body.workflow.name)
        log.error("a task of a body failed, and nobody awaits it", exc_info=error)
