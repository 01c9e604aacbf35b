"""The dashboard's ASGI app: its files, its routes, and who may read and give commands."""

import hashlib
import hmac
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from os import PathLike
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from regrow.actors.errors import ActorStopped, Conflict, NotFound
from regrow.dashboard.api import Api
from regrow.dashboard.source import Source
from regrow.dashboard.steering import BulkForm, CommandForm, give, give_all
from regrow.runtime.runtime import Runtime
from regrow.storage.codec.wire import jsonable
from regrow.storage.errors import DefinitionError, RegrowError, StoreError

_Form = TypeVar("_Form")

LARGEST_COMMAND = 1 << 20
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATUSES = {NotFound: 404, Conflict: 409, StoreError: 503, ActorStopped: 503}
_HEADERS = {
    # Trusted Types make the browser refuse any string that a script would turn into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Dashboard:
    """An ASGI app that shows a `Runtime`, or the store at a path or URL.

    Mount it, as in `app.mount("/regrow", Dashboard(runtime))`, or give it to an ASGI server.
    Whoever can reach it can read everything in the store. With a `token`, those who know it can
    also steer runs, redeliver dead letters and see the attributes of live actors. If it is
    `private` too, only they can read.
    """

    def __init__(
        self,
        runtime_or_store: Runtime | str | PathLike[str],
        token: str | None = None,
        *,
        private: bool = False,
    ) -> None:
        if not isinstance(runtime_or_store, Runtime | str | PathLike):
            raise DefinitionError(
                f"Dashboard was given a {type(runtime_or_store).__name__}. Give a Runtime, or the "
                "path or URL of a store."
            )
        if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise DefinitionError(
                "The dashboard's token must be ASCII text with no spaces, and not empty. Leave it "
                "out for a read-only dashboard."
            )
        if private and token is None:
            raise DefinitionError("A private dashboard needs a token, which is what it asks for.")
        self._token, self._private = token, bool(private)
        self._source = Source(runtime_or_store)
        self._api = Api(self._source, actions=token is not None, private=self._private)
        self._files = {
            each.name: each.read_bytes()
            for each in (files("regrow.dashboard") / "static").iterdir()
            if each.name.rpartition(".")[2] in _TYPES
        }
        routes = [
            Route("/", self._index),
            Route("/static/{name}", self._static),
            Route("/api/order", partial(self._command, CommandForm, give), methods=["POST"]),
            Route("/api/order-all", partial(self._command, BulkForm, give_all), methods=["POST"]),
            Route("/api/{page}", self._page),
        ]
        self._app = Starlette(routes=routes, lifespan=self._lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection."""
        path = scope["path"] if scope["type"] == "http" else ""
        if path and path == scope.get("root_path") and not path.endswith("/"):
            # The page's links are relative, so its own address must end in a slash.
            await RedirectResponse(f"./{path.rpartition('/')[2]}/")(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, app: object) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._source.close()

    async def _index(self, request: Request) -> Response:
        return self._file(request, "index.html")

    async def _static(self, request: Request) -> Response:
        return self._file(request, request.path_params["name"])

    def _file(self, request: Request, name: str) -> Response:
        if (content := self._files.get(name)) is None:
            return _refusal(404, "There is no such file.")
        tag = f'"{hashlib.blake2b(content, digest_size=12).hexdigest()}"'
        headers = {**_HEADERS, "Cache-Control": "no-cache", "ETag": tag}
        if tag in request.headers.get("if-none-match", ""):  # a proxy that compresses adds "W/"
            return Response(None, 304, headers)
        return Response(content, 200, headers, _TYPES[name.rpartition(".")[2]])

    def _has_token(self, request: Request) -> bool:
        # No form can set a header, and no browser adds this one by itself, as it would a cookie.
        given = request.headers.get("x-regrow-token", "")
        return self._token is not None and hmac.compare_digest(given.encode(), self._token.encode())

    async def _page(self, request: Request) -> Response:
        if self._private and not self._has_token(request):
            return _refusal(401, "This dashboard shows nothing without its token.")
        # Unlike all else that is shown, they are not in the store, and may be passwords.
        if request.query_params.get("attributes") and not self._has_token(request):
            if self._token is None:
                return _refusal(403, "Attributes are shown only by a dashboard that has a token.")
            return _refusal(401, "Attributes may hold secrets, so they need the token.")
        if (read := self._api.pages.get(request.path_params["page"])) is None:
            return _refusal(404, "There is no such page.")
        return await _answer(read(request.query_params))

    async def _command(
        self,
        kind: type[_Form],
        act: Callable[[Source, _Form, str], Awaitable[object]],
        request: Request,
    ) -> Response:
        if self._token is None:
            return _refusal(403, "This dashboard is read-only, since it was given no token.")
        if _from_another_site(request):
            return _refusal(403, "Commands are taken only from the dashboard's own page.")
        if not self._has_token(request):
            return _refusal(401, "That is not this dashboard's token.")
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > LARGEST_COMMAND:
                    return _refusal(413, "A command holds at most 1 MiB. Use `regrow signal`.")
            form = msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, ClientDisconnect) as error:
            return _refusal(400, f"The command cannot be read. {error}")
        by = f"dashboard ({request.client.host})" if request.client else "dashboard"
        response = await _answer(act(self._source, form, by))
        self._api.forget()
        return response


def _from_another_site(request: Request) -> bool:
    """The browser's own verdict comes first, since a proxy may have rewritten `Host`."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site != "same-origin"
    if (origin := request.headers.get("origin")) is None:
        return False
    try:
        return urlsplit(origin).netloc != request.headers.get("host")
    except ValueError:
        return True


async def _answer(work: Awaitable[object]) -> Response:
    try:
        return _json(200, await work)
    except RegrowError as error:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
        return _refusal(status, str(error))


def _refusal(status: int, text: str) -> Response:
    return _json(status, {"error": text})


def _json(status: int, data: object) -> Response:
    try:
        content = msgspec.json.encode(data)
    except UnicodeEncodeError:  # a lone surrogate, as in an error about a file's name
        content = msgspec.json.encode(jsonable(msgspec.to_builtins(data)))
    return Response(content, status, _HEADERS, "application/json")
