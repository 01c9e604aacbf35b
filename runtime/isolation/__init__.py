"""Running a step away from the event loop: in a thread, a process, Wasm or an executor."""

from regrow.runtime.isolation.isolator import Isolation

__all__ = ["Isolation"]
