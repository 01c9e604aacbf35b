"""Durable agents with pydantic-ai. Needs `regrow[pydantic-ai]`."""

try:
    from regrow.pydantic_ai.durability import RegrowDurability
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"regrow.pydantic_ai needs {error.name}: pip install 'regrow[pydantic-ai]'", name=error.name
    ) from error

__all__ = ["RegrowDurability"]
