"""One call of a Wasm program, in an instance of its own."""

import re
import struct
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import wasmtime

from regrow.actors.errors import BudgetExceeded
from regrow.actors.policies import Limits
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.workflows.execution.isolation import Usage
from regrow.workflows.wasm.module import MEMORY, WASI, new_engine

if TYPE_CHECKING:
    from regrow.workflows.wasm.steps import Program

MOST_OUTPUT = 16 * 2**20
_STDERR_KEPT = 4096
_MOST_FUEL = 2**63 - 1
_MOST_SUBSCRIPTIONS = 1024
_OUT_OF_MEMORY = re.compile(r"out of memory|memory allocation|bad_alloc|MemoryError", re.IGNORECASE)
_SUBSCRIPTION = struct.Struct("<QB7xI4xQQH6x")
_EVENT = struct.Struct("<QHB21x")
_EFAULT, _EINTR, _EINVAL = 21, 27, 28


class WasmTrap(RuntimeError):
    """A Wasm module trapped, or exited with a status other than zero."""


class Sandbox:
    def __init__(self, program: "Program", limits: Limits, usage: Usage) -> None:
        self._program = program
        self._limits = limits
        self._usage = usage
        self._who = f"Wasm step {program.name!r}"
        self._stopped = threading.Event()
        self._engine = new_engine()  # its own, since an engine's epoch stops all its instances
        self._stdout = bytearray()
        self._stderr = b""
        self._began = 0.0  # when the module's monotonic clock read zero

    def stop(self) -> None:
        """Make the call trap. Any thread may."""
        self._stopped.set()
        self._engine.increment_epoch()

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        program, limits = self._program, self._limits
        bound = program.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        numbers = self._numbers(bound.arguments) if program.export else []
        module = wasmtime.Module.deserialize(self._engine, program.compiled.code)
        store, linker = wasmtime.Store(self._engine), wasmtime.Linker(self._engine)
        fuel = min(limits.fuel or _MOST_FUEL, _MOST_FUEL)
        store.set_fuel(fuel)
        store.set_epoch_deadline(1)
        store.set_limits(
            memory_size=-1 if limits.memory is None else limits.memory,
            table_elements=250_000,
            tables=4,
            memories=1,
        )
        instance = result = None
        failure: Exception | None = None
        try:
            if program.compiled.uses_wasi:
                self._provide_wasi(store, linker, bound.arguments)
            if not self._stopped.is_set():
                instance = linker.instantiate(store, module)
                exports: Any = instance.exports(store)
                if program.export and (initialize := exports.get("_initialize")):
                    initialize(store)
                result = exports[program.export or "_start"](store, *numbers)
        except wasmtime.ExitTrap as exit:
            failure = exit if exit.code or program.export else None
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            failure = error
        finally:
            self._usage.fuel = fuel - store.get_fuel()
            memory = instance and instance.exports(store).get(MEMORY)
            if isinstance(memory, wasmtime.Memory):
                self._usage.peak_memory = memory.data_len(store)
            store.close()
            linker.close()
        if len(self._stdout) > MOST_OUTPUT:
            raise EncodingError(
                f"{self._who} had written {len(self._stdout):,} bytes when it was stopped, and the"
                " limit for a result is 16 MiB. Have it write large data to a granted folder."
            )
        if self._stopped.is_set():
            raise WasmTrap(f"{self._who} was stopped.") from failure
        if failure is not None:
            raise self._explain(failure) from None
        return self._result(result)

    def _numbers(self, arguments: Mapping[str, Any]) -> list[int | float]:
        numbers: list[int | float] = []
        kinds = self._program.compiled.parameters
        for (name, value), kind in zip(arguments.items(), kinds, strict=True):
            bits = int(kind[1:])
            if kind[0] == "f" and isinstance(value, int | float):
                numbers.append(float(value))
            elif isinstance(value, int) and -(2 ** (bits - 1)) <= value < 2**bits:
                numbers.append(int(value))
            else:
                shown = value if isinstance(value, int) else f"<{type(value).__name__}>"
                raise EncodingError(
                    f"{self._who} got {name}={shown}, which is not an {kind}. Pass one that fits."
                )
        return numbers

    def _result(self, result: object) -> Any:
        returns = self._program.returns
        try:
            if self._program.export:
                if returns is bool and isinstance(result, int):
                    return bool(result)
                return msgspec.convert(result, returns)
            return msgspec.json.decode(self._stdout.strip() or b"null", type=returns)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            shown = result if self._program.export else bytes(self._stdout[:200])
            raise EncodingError(
                f"{self._who} answered {shown!r}, which is not its return annotation: {error}."
            ) from None

    def _explain(self, failure: Exception) -> Exception:
        limits, text = self._limits, str(failure)
        stderr = self._stderr.decode(errors="replace").strip()
        code = failure.trap_code if isinstance(failure, wasmtime.Trap) else None
        if limits.fuel is not None and "all fuel consumed" in text:
            return BudgetExceeded(
                f"{self._who} went over its fuel budget of {limits.fuel:,}."
                " Raise Budget(fuel=...) if it needs more.",
                "fuel",
            )
        if isinstance(failure, wasmtime.ExitTrap):
            text = f"it exited with status {failure.code}"
        detail = f"{text}\nIts standard error ends: {stderr!r}" if stderr else text
        # A module that is refused memory is told so, and the host is not. So go by the signs:
        # it said as much, or it gave up with too little room left to double.
        if limits.memory is not None and (
            "exceeds memory limits" in text
            or _OUT_OF_MEMORY.search(stderr)
            or (
                code in (wasmtime.TrapCode.UNREACHABLE, wasmtime.TrapCode.MEMORY_OUT_OF_BOUNDS)
                and 2 * (self._usage.peak_memory or 0) > limits.memory
            )
        ):
            return BudgetExceeded(
                f"{self._who} went over its memory budget of {limits.memory:,} bytes."
                f" Raise Budget(memory=...) if it needs more. {detail}",
                "memory",
            )
        if "unknown import" in text or "incompatible import" in text:
            return DefinitionError(f"{self._who} imports what WASI does not provide: {text}")
        return WasmTrap(f"{self._who} failed: {detail}")

    def _provide_wasi(
        self, store: wasmtime.Store, linker: wasmtime.Linker, arguments: Mapping[str, Any]
    ) -> None:
        program, config = self._program, wasmtime.WasiConfig()
        config.argv = [program.name, *program.args]
        config.env = list(program.env.items())
        for host, guest, writable in program.folders:
            config.preopen_dir(host, guest, writable)
        if program.export is None:
            # Standard input has to be a file. It is opened here, so its name can go at once.
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "input")
                path.write_bytes(self._input(arguments))
                config.stdin_file = path
        linker.define_wasi()
        linker.allow_shadowing = True
        number = wasmtime.ValType.i32
        kind = wasmtime.FuncType([number() for _ in range(4)], [number()])
        linker.define_func(WASI, "poll_oneoff", kind, self._poll, access_caller=True)
        config.stdout_custom = self._write_out
        config.stderr_custom = self._write_error
        store.set_wasi(config)
        self._began = time.monotonic()

    def _input(self, arguments: Mapping[str, Any]) -> bytes:
        value = next(iter(arguments.values())) if len(arguments) == 1 else dict(arguments)
        try:
            return msgspec.json.encode(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodingError(f"{self._who} cannot take its input as JSON: {error}.") from None

    def _write_out(self, data: bytes) -> None:
        if len(self._stdout) <= MOST_OUTPUT and self._program.export is None:
            self._stdout += data
        if len(self._stdout) > MOST_OUTPUT:
            self.stop()

    def _write_error(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_STDERR_KEPT:]

    def _poll(self, caller: wasmtime.Caller, source: int, target: int, count: int, out: int) -> int:
        """WASI's `poll_oneoff`, which is how a module sleeps. wasmtime's own cannot be woken."""
        memory = caller.get(MEMORY)
        if not isinstance(memory, wasmtime.Memory) or not 0 < count <= _MOST_SUBSCRIPTIONS:
            return _EINVAL
        source, target, out = (address % 2**32 for address in (source, target, out))
        end = source + count * _SUBSCRIPTION.size
        if max(end, target + count * _EVENT.size, out + 4) > memory.data_len(caller):
            return _EFAULT
        waits = []
        for tag, kind, clock, nanoseconds, _, absolute in _SUBSCRIPTION.iter_unpack(
            memory.read(caller, source, end)
        ):
            delay = nanoseconds / 1e9 if kind == 0 else 0.0  # files are always ready
            if kind == 0 and absolute & 1:
                delay -= time.time() if clock == 0 else time.monotonic() - self._began
            waits.append((max(delay, 0.0), tag, kind))
        shortest = min(waits)[0]
        if self._stopped.wait(min(shortest, threading.TIMEOUT_MAX)):
            return _EINTR
        events = [_EVENT.pack(tag, 0, kind) for delay, tag, kind in waits if delay <= shortest]
        memory.write(caller, b"".join(events), target)
        memory.write(caller, struct.pack("<I", len(events)), out)
        return 0
