"""What state machines and event-sourced actors both need."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from regrow.actors.durable.archive import check_page
from regrow.actors.durable.state_store import StateStore
from regrow.actors.units import whole
from regrow.storage.errors import DefinitionError, Rejected
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Condition, Query, Row, Table


def specialise(kind: type, base: type, message: str, annotations: Mapping[str, Any]) -> None:
    """Give `kind` its own copy of a generic message, as calls are stored by their annotations."""
    generic: FunctionType = vars(base)[message]
    if generic.__code__ is getattr(getattr(kind, message), "__code__", message):
        copy = FunctionType(generic.__code__, generic.__globals__, message, generic.__defaults__)
        copy.__doc__, copy.__qualname__ = generic.__doc__, f"{kind.__qualname__}.{message}"
        copy.__annotations__ = dict(annotations)
        setattr(kind, message, copy)


async def page(state_store: StateStore, table: Table[Row], after: int, limit: int) -> list[Row]:
    """Some of an actor's own history. A caller's mistake is refused, and crashes nothing."""
    try:
        after, limit = min(whole(after, "`after`", 0), 2**63 - 1), check_page(limit)
    except DefinitionError as error:
        raise Rejected(*error.args) from None
    query = history_query(state_store, table, after, limit)
    return await state_store.router.writer.select(query, retry=THROUGH_OUTAGES)


def history_query(state_store: StateStore, table: Table[Row], after: int, limit: int) -> Query[Row]:
    where: list[Condition] = [("kind", "=", state_store.kind), ("key", "=", state_store.key)]
    return Query(table, [*where, ("number", ">", after)], ("number",), limit=limit)
