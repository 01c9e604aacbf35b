"""Puts the operations that a body makes on a `Ref` in its journal."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from regrow.actors.actor import Exit
from regrow.actors.calls import message_name
from regrow.actors.owned import broadcast
from regrow.actors.ref import Ref
from regrow.actors.topics.topic import Topic
from regrow.storage.codec import Signature, decode_error, encode_error, pack, unpack
from regrow.storage.errors import RegrowError
from regrow.workflows.path_ref import PathRef
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.loop import user_site
from regrow.workflows.replay.request import Operation, Request
from regrow.workflows.signals import sending
from regrow.workflows.store.journal import Kind
from regrow.workflows.store.names import RUN

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine


def _live(ref: Ref[Any]) -> Ref[Any]:
    return ref.found() if isinstance(ref, PathRef) else ref


class Recording:
    """The `Recorder` of one body. `engine` is asked for only when a call is carried out."""

    def __init__(self, body: Body, engine: "Callable[[], Engine]") -> None:
        self._body = body
        self._engine = engine

    def _request(self, kind: Kind, name: str) -> Request:
        return self._body.request(kind, name, user_site(sys._getframe(1)))

    def _message(
        self,
        kind: Kind,
        verb: str,
        ref: Ref[Any],
        message: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> tuple[Request, Signature, Callable[[str | None], None] | None]:
        """Also returns what posts the message, if its receiver is durable."""
        receiver = getattr(ref, "_class", None)
        name = message_name(message, receiver if hasattr(receiver, "_regrow_stored") else None)
        handler = getattr(receiver, name, message)
        signature = self._body.codecs.signature(getattr(handler, "__func__", handler), 1)
        request = self._request(kind, f"{verb} {name} of {ref.path}")
        blob = signature.encode(args, kwargs, f"The call of {name} on {ref.path}")
        request.arguments, request.signature = blob, signature
        if (durable := ref._durable()) is None:
            return request, signature, None

        def post(token: str | None) -> None:
            office = self._engine().router
            back = None if token is None else (RUN, self._body.header.id, token)
            address = durable._kind, durable._key
            office.send(office.compose(*address, name, blob, once=durable._once, reply_to=back))

        return request, signature, post

    def tell(
        self, ref: Ref[Any], message: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        request, signature, post = self._message("tell", "tell", ref, message, args, kwargs)
        if post is not None:
            request.target = partial(post, None)
        else:
            told = partial(_call, ref, "tell", message, signature, request)
            request.target = partial(self._after_commit, request.name, told)
        self._body.submit(request)

    def kill(self, ref: Ref[Any]) -> None:
        request = self._request("tell", f"kill {ref.path}")
        request.target = partial(self._after_commit, request.name, lambda: _live(ref).kill())
        self._body.submit(request)

    def _after_commit(self, name: str, effect: Callable[[], object]) -> None:
        engine = self._engine()

        def act() -> None:
            try:
                effect()
            except (RegrowError, TypeError) as error:  # the body has gone on, and cannot be told
                engine.log(run=self._body.header.id).warning(f"could not {name}", error=error)

        engine.writer.after(partial(engine.system.carrying().run, act))

    async def send(
        self, ref: Ref[Any], message: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        request, signature, post = self._message("op", "send", ref, message, args, kwargs)
        if post is not None:
            request.target = Operation(post=lambda _: post(None), answered=False)
        else:
            sent = partial(_call, ref, "send", message, signature, request)
            request.target = Operation(perform=sent)
        await self._body.submit(request)

    async def ask(
        self, ref: Ref[Any], message: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        request, signature, post = self._message("op", "ask", ref, message, args, kwargs)

        async def perform() -> bytes:
            reply = await _call(ref, "ask", message, signature, request)
            return signature.result.encode(reply, f"The reply of {ref.path}")

        request.target = Operation(perform=perform) if post is None else Operation(post=post)
        request.decode = signature.result.decode
        return await self._body.submit(request)

    async def publish(self, topic: Topic[Any], payload: object) -> None:
        catalog, codecs = topic._catalog, self._body.codecs
        type, blob = catalog.encode(codecs, payload)
        request = self._request("op", f"publish {type} to {topic.name}")
        request.signature = codecs.signature(sending(catalog.members.get(type, Any)))
        request.arguments = request.signature.encode((payload, None), {}, request.name)

        def post(_: str) -> None:
            services = self._engine().services
            if topic._durable:
                services.log.append(topic._row, services.log.event(topic.name, type, blob))
            else:
                copy = catalog.decode(codecs, type, blob, 0)
                tell = partial(broadcast, services.system, topic.name, type, copy)
                self._after_commit(request.name, tell)

        request.target = Operation(post=post, answered=False)
        await self._body.submit(request)

    def _perform(
        self, name: str, perform: Callable[[], Awaitable[bytes | None]], watches: bool
    ) -> Request:
        request = self._request("op", name)
        request.target = Operation(perform=perform, watches=watches)
        request.decode = unpack
        return self._body.submit(request)

    async def stop(self, ref: Ref[Any]) -> None:
        await self._perform(f"stop {ref.path}", lambda: _live(ref).stop(), False)

    async def wait(self, ref: Ref[Any]) -> Exit:
        async def perform() -> bytes:
            error = (await _live(ref).wait()).error
            return pack(None if error is None else encode_error(error))

        blob = await self._perform(f"the end of {ref.path}", perform, True)
        return ref._exit(None if blob is None else decode_error(blob))


def _call(ref: Ref[Any], verb: str, message: Any, signature: Signature, request: Request) -> Any:
    """The receiver gets its own copy of the arguments, as they were recorded."""
    args, kwargs = signature.decode(request.arguments or b"", f"The call of {request.name}")
    return getattr(_live(ref), verb)(message, *args, **kwargs)
