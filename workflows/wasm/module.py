"""Compiling a Wasm module, and checking it against the function that stands for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import wasmtime

from regrow.actors.units import suggestion
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from regrow.workflows.wasm.steps import Program

WASI = "wasi_snapshot_preview1"
MEMORY = "regrow:memory"
_MEMORY_SECTION, _EXPORT_SECTION = 5, 7


@dataclass(frozen=True)
class Compiled:
    code: bytes
    parameters: list[str]  # such as "i32"
    uses_wasi: bool


def new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.epoch_interruption = True
    config.parallel_compilation = False  # its threads would outlive the runtime
    # Each of these is a way to take memory, or to wait, that the limits do not reach.
    config.wasm_threads = False
    config.wasm_memory64 = False
    config.wasm_multi_memory = False
    config.wasm_gc = False
    return wasmtime.Engine(config)


def compile_program(program: "Program") -> Compiled:
    source = program.source
    where = str(source) if isinstance(source, Path) else "its module"

    def refuse(why: str) -> DefinitionError:
        return DefinitionError(f"Wasm step {program.name!r} cannot use {where}: {why}")

    engine = new_engine()
    try:
        data = source.read_bytes() if isinstance(source, Path) else source
        binary = data if data.startswith(b"\0") else bytes(wasmtime.wat2wasm(data))
        wasmtime.Module.validate(engine, binary)
        module = wasmtime.Module(engine, _export_memory(binary))
    except OSError as error:
        raise refuse(f"{error.strerror}. Give the path of a .wasm or .wat file.") from error
    except wasmtime.WasmtimeError as error:
        raise refuse(f"it is not a valid module. {error}") from None

    for needed in module.imports:
        if needed.module != WASI:
            raise refuse(
                f"it imports {needed.module}.{needed.name}, and only {WASI} is provided."
                " Build it for wasm32-wasip1, or with no imports."
            )
    exports = {
        e.name: kind for e in module.exports if isinstance(kind := e.type, wasmtime.FuncType)
    }
    name = program.export or "_start"
    if name not in exports:
        raise refuse(
            f"it exports no function {name!r}.{suggestion(name, exports)}"
            f" Its functions are: {', '.join(exports) or 'none'}."
        )
    parameters = [str(kind) for kind in exports[name].params]
    if not {*parameters, *map(str, exports[name].results)} <= {"i32", "i64", "f32", "f64"}:
        raise refuse(f"{name!r} takes or returns more than numbers. Use wasm_command for data.")
    declared = len(program.signature.parameters) if program.export else 0
    if declared != len(parameters):
        raise refuse(
            f"{name!r} takes ({', '.join(parameters)}), but {declared} parameters are declared."
            " Make the two agree."
        )
    return Compiled(bytes(module.serialize()), parameters, bool(module.imports))


def _export_memory(binary: bytes) -> bytes:
    """Add an export of a valid module's memory, which is the only way to learn its size."""
    position, has_memory = 8, False
    while position < len(binary):
        size, body = _read_number(binary, position + 1)
        if binary[position] == _MEMORY_SECTION:
            has_memory = _read_number(binary, body)[0] > 0
        elif binary[position] == _EXPORT_SECTION and has_memory:
            count, entries = _read_number(binary, body)
            entry = _number(len(MEMORY)) + MEMORY.encode() + b"\x02\x00"  # memory 0
            section = _number(count + 1) + binary[entries : body + size] + entry
            return binary[: position + 1] + _number(len(section)) + section + binary[body + size :]
        position = body + size
    return binary


def _read_number(data: bytes, position: int) -> tuple[int, int]:
    """The LEB128 number at `position`, and the position after it."""
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position


def _number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)
