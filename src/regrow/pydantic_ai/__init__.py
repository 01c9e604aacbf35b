"""Durable agents with pydantic-ai. Needs the `pydantic-ai` extra."""

try:
    from regrow.pydantic_ai.durability import RegrowDurability
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"regrow.pydantic_ai needs {error.name}: pip install pydantic-ai-slim", name=error.name
    ) from error

__all__ = ["RegrowDurability"]
