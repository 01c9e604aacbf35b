"""The classes that users derive their actors from."""

import inspect
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from regrow.actors.calls import is_async
from regrow.actors.policies import Budget, Mailbox
from regrow.actors.settings import Settings, check_name, overrides
from regrow.actors.units import Duration, check_options, seconds, whole
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from regrow.actors.context import Context
    from regrow.actors.ref import Ref

_S = TypeVar("_S")
_HOOKS = ("on_start", "on_stop", "on_exit")


@dataclass(frozen=True)
class Exit:
    """How the actor at `path` ended: `error` is `None` if it stopped cleanly."""

    path: str
    error: BaseException | None
    # Which actor of that name it was. It means nothing outside this process, so it is no field.
    _serial: ClassVar[int | None] = None

    def of(self, ref: "Ref[object]") -> bool:
        """Whether this is the end of `ref`'s actor. False for a later actor of the same name."""
        return ref.path == self.path and (self._serial is None or ref._was(self._serial))

    def _numbered(self, serial: int) -> Self:
        object.__setattr__(self, "_serial", serial)
        return self


class Actor:
    """Each `async def` method is a message, unless its name begins with `_` or `on_`.

    One message runs at a time, across its awaits. A handler that raises `Rejected` answers with it
    and carries on; anything else is a crash. `class Fast(Actor, budget=Budget(time=2))` sets the
    `mailbox`, `budget` or `weight` of a class and its subclasses.
    """

    _regrow_settings: ClassVar[Settings] = Settings()
    _regrow_ctx: "Context[Any]"

    @property
    def ctx(self) -> "Context[Self]":
        """This instance's view of the runtime, from `on_start` onwards."""
        try:
            return self._regrow_ctx
        except AttributeError:
            raise DefinitionError(
                f"This {type(self).__name__} has no ctx, as no runtime has started it."
                " Use ctx from on_start onwards, not in __init__."
            ) from None

    def __init_subclass__(
        cls,
        *,
        mailbox: Mailbox | None = None,
        budget: Budget | None = None,
        weight: int | None = None,
        **unknown: object,
    ) -> None:
        given = {"mailbox": mailbox, "budget": budget, "weight": weight}
        durable = ("name", "version", "idle") if hasattr(cls, "_regrow_stored") else ()
        check_options(unknown, cls.__name__, (*given, *durable))
        super().__init_subclass__()
        for hook in _HOOKS:
            if inspect.isasyncgenfunction(getattr(cls, hook)):
                raise DefinitionError(
                    f"{cls.__name__}.{hook} has a `yield`, and a hook must run to its end. To hold"
                    " something until the actor stops, use `await self.ctx.enter(manager)`."
                )
            if not is_async(getattr(cls, hook)):
                raise DefinitionError(f"{cls.__name__}.{hook} must be an `async def`.")
        cls._regrow_settings = replace(
            cls._regrow_settings,
            kind=cls,
            starts=cls.on_start is not Actor.on_start,
            stops=cls.on_stop is not Actor.on_stop,
            durable=bool(durable),
            names={},
            **overrides(cls.__name__, given),
        )

    async def on_start(self) -> None:
        """Runs before the first message, and again after each restart. Raising fails the start."""

    async def on_stop(self, error: BaseException | None) -> None:
        """Runs after the last message, once children and tasks have ended.

        `error` is what crashed the actor. It is skipped if `on_start` failed, or if the actor
        outlasted its `shutdown`. What it raises is logged, and changes nothing else.
        """

    async def on_exit(self, exit: Exit) -> None:
        """Runs as a message when an actor that this one watches has ended for good."""


@dataclass(frozen=True, slots=True)
class Stored:
    """How a durable class appears in the store."""

    name: str = ""
    version: int = 1
    idle: float = 60.0


class DurableActor(Actor, Generic[_S]):
    """An actor whose `state` is committed to the store; `_S()` is the first state.

    Each message is a transaction: its state, mail and timers commit together, or not at all.
    The class options are `name` (in the store; the class's own by default), `version` (1) and
    `idle` (an entity leaves memory after this long; 60 s).
    """

    _regrow_stored: ClassVar[Stored] = Stored()
    state: _S

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        version: int | None = None,
        idle: Duration | None = None,
        mailbox: Mailbox | None = None,
        budget: Budget | None = None,
        weight: int | None = None,
        **unknown: object,
    ) -> None:
        super().__init_subclass__(mailbox=mailbox, budget=budget, weight=weight, **unknown)
        inherited, owner = cls._regrow_stored, cls.__name__
        check_name(owner if name is None else name, f"The durable class {owner}")
        cls._regrow_stored = Stored(
            name or owner,
            inherited.version if version is None else whole(version, f"The version of {owner}"),
            inherited.idle if idle is None else seconds(idle, f"The idle time of {owner}"),
        )

    @classmethod
    def migrate(cls, version: int, old: Any) -> Any:
        """Turn `old`, the plain data stored at `version`, into that of the next version."""
        raise NotImplementedError(f"{cls.__name__} has no migrate()")
