"""Puts the operations that a body makes on a `Ref` in its journal."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from regrow.actors.actor import Exit
from regrow.actors.calls import message_name
from regrow.actors.durable.address import DurableRef
from regrow.actors.ref import Ref
from regrow.actors.topics.bound import broadcast
from regrow.actors.topics.topic import Topic
from regrow.storage.codec import Signature, decode_error, encode_error, pack, unpack
from regrow.storage.errors import DefinitionError, RegrowError
from regrow.workflows.path_ref import PathRef
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.request import Operation, Request
from regrow.workflows.replay.sites import user_site
from regrow.workflows.signals import sending
from regrow.workflows.store.names import RUN

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine


_Args = tuple[Any, ...]
_Keywords = Mapping[str, Any]


def _live(ref: Ref[Any]) -> Ref[Any]:
    return ref.found() if isinstance(ref, PathRef) else ref


class _Message(NamedTuple):
    """A message that a body sends, as it is recorded."""

    name: str
    arguments: bytes
    signature: Signature
    post: Callable[[str | None], None] | None  # stores it, if its receiver is durable
    call: Callable[[], Any]  # sends it, if not


class Recording:
    """The `Recorder` of one body. `engine` is asked for only when a call is carried out."""

    def __init__(self, body: Body, engine: "Callable[[], Engine]") -> None:
        self._body = body
        self._engine = engine

    def _submit(self, kind: str, name: str, target: object, **more: Any) -> Request:
        site = user_site(sys._getframe(1))
        return self._body.submit(Request(self._body, kind, name, site, target, **more))

    def _send(self, kind: str, sent: _Message, target: object, **more: Any) -> Request:
        more |= {"arguments": sent.arguments, "signature": sent.signature}
        return self._submit(kind, sent.name, target, **more)

    def _message(
        self, verb: str, ref: Ref[Any], message: Any, args: _Args, kwargs: _Keywords
    ) -> _Message:
        receiver = getattr(ref, "_class", None)
        name = message_name(message, receiver if hasattr(receiver, "_regrow_stored") else None)
        handler = getattr(receiver, name, message)
        signature = self._body.codecs.signature(getattr(handler, "__func__", handler), 1)
        blob = signature.encode(args, kwargs, f"The call of {name} on {ref.path}")
        recorded, durable = f"{verb} {name} of {ref.path}", ref._durable()
        if durable is not None and ref._limit is not None:
            raise DefinitionError(
                f"In a workflow's body, within() cannot limit a message to {ref.path}, which is"
                " durable. Send it from a step, or race the call with flow.sleep()."
            )

        def post(token: str | None) -> None:
            assert isinstance(durable, DurableRef)
            router = self._engine().router
            back = None if token is None else (RUN, self._body.header.id, token)
            address = durable._kind, durable._key
            router.send(router.compose(*address, name, blob, once=durable._once, reply_to=back))

        def call() -> Any:
            """The receiver gets its own copy of the arguments, as they were recorded."""
            args, kwargs = signature.decode(blob, f"The call of {recorded}")
            return getattr(_live(ref), verb)(message, *args, **kwargs)

        stored = isinstance(durable, DurableRef)
        return _Message(recorded, blob, signature, post if stored else None, call)

    def tell(self, ref: Ref[Any], message: Any, args: _Args, kwargs: _Keywords) -> None:
        sent = self._message("tell", ref, message, args, kwargs)
        if (post := sent.post) is not None:
            self._send("tell", sent, lambda *_: post(None))
        else:
            self._send("tell", sent, lambda *_: self._after_commit(sent.name, sent.call))

    def kill(self, ref: Ref[Any]) -> None:
        name = f"kill {ref.path}"
        self._submit("tell", name, lambda *_: self._after_commit(name, lambda: _live(ref).kill()))

    def _after_commit(self, name: str, effect: Callable[[], object]) -> None:
        engine = self._engine()

        def act() -> None:
            try:
                effect()
            except (RegrowError, TypeError) as error:  # the body has gone on, and cannot be told
                engine.log(run=self._body.header.id).warning(f"could not {name}", error=error)

        engine.writer.after(partial(engine.system.carrying().run, act))

    async def send(self, ref: Ref[Any], message: Any, args: _Args, kwargs: _Keywords) -> None:
        sent = self._message("send", ref, message, args, kwargs)
        if (post := sent.post) is not None:
            await self._send("op", sent, Operation(post=lambda _: post(None), answered=False))
        else:
            await self._send("op", sent, Operation(perform=sent.call))

    async def ask(self, ref: Ref[Any], message: Any, args: _Args, kwargs: _Keywords) -> Any:
        sent = self._message("ask", ref, message, args, kwargs)
        result = sent.signature.result

        async def perform() -> bytes:
            return result.encode(await sent.call(), f"The reply of {ref.path}")

        operation = Operation(perform=perform) if sent.post is None else Operation(post=sent.post)
        return await self._send("op", sent, operation, decode=result.decode)

    async def publish(self, topic: Topic[Any], payload: object, key: str | None) -> None:
        catalog, codecs = topic._catalog, self._body.codecs
        type, blob = catalog.encode(codecs, payload)
        name = f"publish {type} to {topic.name}"
        signature = codecs.signature(sending(catalog.members.get(type, Any)))
        arguments = signature.encode((payload, key), {}, name)

        def post(_: str) -> None:
            services = self._engine().services
            if topic._durable:
                services.log.append(topic._row, services.log.event(topic.name, type, blob, key))
            else:
                copy = catalog.decode(codecs, type, blob, 0)
                tell = partial(broadcast, services.system, topic.name, type, copy, key)
                self._after_commit(name, tell)

        operation = Operation(post=post, answered=False)
        await self._submit("op", name, operation, arguments=arguments, signature=signature)

    async def stop(self, ref: Ref[Any]) -> None:
        await self._submit("op", f"stop {ref.path}", Operation(perform=lambda: _live(ref).stop()))

    async def wait(self, ref: Ref[Any]) -> Exit:
        async def perform() -> bytes:
            error = (await _live(ref).wait()).error
            return pack(None if error is None else encode_error(error))

        operation = Operation(perform=perform, watches=True)
        blob = await self._submit("op", f"the end of {ref.path}", operation, decode=unpack)
        return ref._exit(None if blob is None else decode_error(blob))
