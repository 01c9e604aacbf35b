"""What `context()` returns in a process that has no runtime."""

from collections.abc import Callable
from typing import Any, NoReturn

from regrow.actors.log import logger
from regrow.actors.units import amount
from regrow.storage.errors import DefinitionError


class RemoteContext:
    def __init__(
        self,
        step: str,
        key: str,
        attempt: int,
        log_fields: dict[str, object],
        on_spend: Callable[[str, float], None],
    ) -> None:
        self.key = key
        self.attempt = attempt
        self.run_id = log_fields.get("run")
        self._step = step
        self._log_fields = log_fields
        self._on_spend = on_spend

    @property
    def log(self) -> Any:
        return logger("regrow.actors", **self._log_fields)

    def spend(self, resource: str, amount: float) -> None:
        self._on_spend(resource, _checked(amount, resource))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise DefinitionError(
            f"Step {self._step!r} used context().{name}, but it runs away from the runtime, where"
            " only key, attempt, run_id, log and spend work. Pass what it needs as an argument."
        )


def _checked(value: float, resource: str) -> float:
    return amount(value, f"The amount of {resource!r} spent")
