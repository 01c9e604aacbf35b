"""Steps away from the loop, in a module that is quick for a worker process to import."""

from contextvars import ContextVar

from regrow import step

request_id = ContextVar("request_id", default=None)


@step
def in_thread() -> str | None:
    return request_id.get()


@step(isolation="process")
def in_process() -> str | None:
    return request_id.get()
