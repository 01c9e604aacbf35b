"""Where the outcome of a message goes, and what set the message off."""

import asyncio
from typing import Any, Protocol


class Receipt(Protocol):
    """Where a message's outcome goes. An asker's Future is one."""

    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class _Unheard:
    """A receipt that does nothing with the outcome."""

    __slots__ = ("unprompted",)

    unprompted: bool  # no message from outside set it off

    def done(self) -> bool:
        return False

    def set_result(self, result: object, /) -> None:
        pass

    def set_exception(self, error: BaseException, /) -> None:
        pass


class InstanceReceipt(_Unheard):
    """The receipt of a tick or an exit notice, which is meant for one instance alone."""

    __slots__ = ()


class TaskResult(InstanceReceipt):
    """The receipt of a task's result. Unlike a tick, one that is not handled is a dead letter."""

    __slots__ = ()

    def done(self) -> bool:
        return True


class _Told(_Unheard):
    """The receipt of an unprompted `tell`, for which nobody waits."""

    unprompted = True

    def done(self) -> bool:
        return True


TOLD = _Told()


class Relayed(_Told):
    """The receipt of a `tell` that goes back to what another actor did unprompted."""

    unprompted = False

    def __init__(self, origin: object) -> None:
        self.origin = origin


class Asked(asyncio.Future[Any]):
    """The receipt of an `ask` that goes back to what the actor `origin` did unprompted."""

    def __init__(self, origin: object, unprompted: bool) -> None:
        super().__init__()
        self.origin, self.unprompted = origin, unprompted
