"""What `context()` returns in a process that has no runtime."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from regrow.actors.log import logger
from regrow.actors.units import amount
from regrow.storage.codec import Codecs
from regrow.storage.errors import DefinitionError
from regrow.workflows.streams.step_output import Written
from regrow.workflows.streams.stream import check_stream


class RemoteContext:
    def __init__(
        self,
        step: str,
        key: str,
        attempt: int,
        log_fields: dict[str, object],
        on_spend: Callable[[str, float], None],
        on_write: Callable[[str, bytes], None],
    ) -> None:
        self.key = key
        self.attempt = attempt
        self.run_id = log_fields.get("run")
        self._step = step
        self._log_fields = log_fields
        self._on_spend = on_spend
        self._on_write = on_write
        self._codecs: Codecs | None = None

    @property
    def log(self) -> Any:
        return logger("regrow.actors", **self._log_fields)

    def spend(self, resource: str, amount: float) -> None:
        self._on_spend(resource, _checked(amount, resource))

    def write(self, stream: object, value: object) -> Awaitable[None]:
        checked, self._codecs = check_stream(stream, "ctx.write"), self._codecs or Codecs()
        self._on_write(checked.name, checked._encode(self._codecs, value))
        return Written()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise DefinitionError(
            f"Step {self._step!r} used context().{name}, but it runs away from the runtime, where"
            " only key, attempt, run_id, log, spend and write work. Pass what it needs as an"
            " argument."
        )


def _checked(value: float, resource: str) -> float:
    return amount(value, f"The amount of {resource!r} spent")
