"""A stand-in for OpenAI's chat completions on loopback, so that an agent runs with no API key."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


@dataclass
class Answer:
    """Text, or calls of tools by name and arguments. Text may come in pieces, each in its time."""

    text: str | Iterable[str] = ""
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)


@dataclass
class Refusal:
    status: int
    headers: dict[str, str] = field(default_factory=dict)


class MockModel(ThreadingHTTPServer):
    """Serves at `url` within a `with` block. `respond` gets each request's messages."""

    def __init__(self, respond: Callable[[list[dict[str, Any]]], Answer | Refusal]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: MockModel
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client has gone, or the answer is to break off
            super().handle()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = self.server.respond(request["messages"])
        if isinstance(answer, Refusal):
            self.send(answer.status, "application/json", ['{"error": {}}'], answer.headers)
            return
        pieces = re.findall(r"\s*\S+", answer.text) if isinstance(answer.text, str) else answer.text
        calls = [
            {
                "index": at,
                "id": f"call-{len(request['messages'])}-{at}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for at, (name, arguments) in enumerate(answer.calls)
        ]

        def completion(kind: str, last: bool, **choice: object) -> str:
            reason = ("tool_calls" if calls else "stop") if last else None
            choices = [{"index": 0, "finish_reason": reason, **choice}]
            head = {"id": "mock", "object": kind, "created": 1, "model": request["model"]}
            return json.dumps({**head, "choices": choices, "usage": USAGE if last else None})

        def events() -> Iterator[str]:
            for piece in pieces:
                yield completion("chat.completion.chunk", False, delta={"content": piece})
            yield completion("chat.completion.chunk", True, delta={"tool_calls": calls})
            yield "[DONE]"

        if request.get("stream"):
            self.send(200, "text/event-stream", (f"data: {event}\n\n" for event in events()), {})
        else:
            message = {"role": "assistant", "content": "".join(pieces) or None, "tool_calls": calls}
            whole = completion("chat.completion", True, message=message)
            self.send(200, "application/json", [whole], {})

    def send(self, status: int, kind: str, chunks: Iterable[str], headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {
            "content-type": kind,
            "transfer-encoding": "chunked",
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in map(str.encode, chunks):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: object) -> None:
        pass
