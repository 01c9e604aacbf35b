"""Functions whose body is a WebAssembly module, to be made into steps."""

import functools
import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

from regrow.actors.policies import Limits
from regrow.storage.errors import DefinitionError
from regrow.workflows.execution.isolation import Usage

if TYPE_CHECKING:
    from regrow.workflows.wasm.module import Compiled
    from regrow.workflows.wasm.sandbox import Sandbox

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Path: TypeAlias = str | os.PathLike[str]

_UNLIMITED = Limits(None, None, None, None, None, None)


def wasm_function(
    module: _Path | bytes, export: str | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Replace a function's body with a function over numbers that a Wasm module exports.

    `module` is a `.wasm` or `.wat` file, or its bytes. A relative path is looked for beside the
    decorated function's file, then in the working directory. `export` is the function's own name
    by default. Each call has a fresh instance, with no files, network or environment.

        @step(budget=Budget(fuel=1_000_000, memory="16MB"))
        @wasm_function("maths.wasm")
        def fib(n: int) -> int:
            raise NotImplementedError  # only the signature is used
    """
    _check_module(module, "wasm_function")
    return lambda stub: _function(Program(stub, _locate(module, stub), export or stub.__name__))


def wasm_command(
    module: _Path | bytes,
    *,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    read: Mapping[str, _Path] | None = None,
    write: Mapping[str, _Path] | None = None,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Replace a function's body with a WASI command that reads JSON and writes JSON.

    Standard input holds the function's one argument, or an object of them by name if it has
    several. Standard output, at most 16 MiB, is decoded by the return annotation. The command sees
    only `args`, `env`, and the host's folders that `read` and `write` map its paths to, as in
    `read={"/data": "./tables"}`. It has no network. `module` is as for `wasm_function`.
    """
    _check_module(module, "wasm_command")
    if isinstance(args, str):
        raise DefinitionError(f"wasm_command has args={args!r}. Give a list of strings.")
    folders = [
        (os.path.abspath(host), guest, writable)
        for writable, granted in ((False, read), (True, write))
        for guest, host in (granted or {}).items()
    ]
    return lambda stub: _function(
        Program(stub, _locate(module, stub), None, list(args), dict(env or {}), folders)
    )


@dataclass
class Program:
    """A module and what it is granted. It is compiled once, when first needed."""

    stub: Callable[..., Any]
    source: Path | bytes
    export: str | None  # None for a command
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    folders: list[tuple[str, str, bool]] = field(default_factory=list)  # host, guest, writable

    @property
    def name(self) -> str:
        return self.stub.__name__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.stub)

    @functools.cached_property
    def returns(self) -> Any:
        return typing.get_type_hints(self.stub, include_extras=True).get("return", Any)

    @functools.cached_property
    def compiled(self) -> "Compiled":
        try:
            import wasmtime  # noqa: F401
        except ImportError as error:
            raise DefinitionError(
                f"Wasm step {self.name!r} needs wasmtime: pip install wasmtime"
            ) from error
        from regrow.workflows.wasm.module import compile_program

        return compile_program(self)

    def sandbox(self, limits: Limits, usage: Usage) -> "Sandbox":
        self.check(limits)
        from regrow.workflows.wasm.sandbox import Sandbox

        return Sandbox(self, limits, usage)

    def check(self, limits: Limits | None) -> None:
        if self.folders and limits is not None and limits.files is not None:
            raise DefinitionError(
                f"Wasm step {self.name!r} has a files budget, but the files that it opens in a"
                " granted folder cannot be counted. Drop the budget or the folders."
            )
        for host, _, _ in self.folders:
            if not os.path.isdir(host):
                raise DefinitionError(
                    f"Wasm step {self.name!r} is granted {host}, which is not a folder. Create it."
                )
        _ = self.compiled


def _check_module(module: object, decorator: str) -> None:
    if not isinstance(module, str | bytes | os.PathLike):
        raise DefinitionError(
            f"{decorator} was given {module!r}. Give it a module: @{decorator}('module.wasm')."
        )


def _locate(module: _Path | bytes, stub: Callable[..., Any]) -> Path | bytes:
    if not inspect.isfunction(stub) or inspect.iscoroutinefunction(stub):
        raise DefinitionError(
            f"{stub!r} cannot stand for a Wasm module. Decorate a plain `def`, below any @step."
        )
    if isinstance(module, bytes):
        return module
    beside = Path(stub.__code__.co_filename).parent / module
    return (beside if os.path.exists(beside) else Path(module)).absolute()


def _function(program: Program) -> Callable[..., Any]:
    @functools.wraps(program.stub)
    def call(*args: Any, **kwargs: Any) -> Any:
        return program.sandbox(_UNLIMITED, Usage()).call(args, kwargs)

    vars(call).update(__regrow_isolation__="wasm", __regrow_wasm__=program)
    return call
