"""Small Wasm modules, and the functions that stand for them."""

from regrow.workflows.wasm.steps import wasm_command, wasm_function

NUMBERS = b"""(module
  (memory 1)
  (global $calls (mut i32) (i32.const 0))
  (func (export "add") (param i64 i64) (result i64) (i64.add (local.get 0) (local.get 1)))
  (func (export "calls") (result i32)
    (global.set $calls (i32.add (global.get $calls) (i32.const 1))) (global.get $calls))
  (func (export "forever") (loop (br 0)))
  (func (export "bomb") (loop (br_if 0 (i32.ne (memory.grow (i32.const 1)) (i32.const -1))))
    unreachable)
  (func (export "divide") (param i32 i32) (result i32) (i32.div_s (local.get 0) (local.get 1))))"""


@wasm_function(NUMBERS)
def add(a: int, b: int = 1) -> int: ...


@wasm_function(NUMBERS)
def calls() -> int: ...


@wasm_function(NUMBERS)
def forever() -> None: ...


@wasm_function(NUMBERS)
def bomb() -> None: ...


@wasm_function(NUMBERS)
def divide(a: int, b: int) -> int: ...


def command(body):
    """A WASI command with 64 KiB to read into at 1024, and `$say` to write from there."""
    calls = {
        "fd_read": "i32 i32 i32 i32",
        "fd_write": "i32 i32 i32 i32",
        "poll_oneoff": "i32 i32 i32 i32",
        "environ_sizes_get": "i32 i32",
        "path_open": "i32 i32 i32 i32 i32 i64 i64 i32 i32",
    }
    imports = "".join(
        f'(import "wasi_snapshot_preview1" "{name}" (func ${name} (param {kinds}) (result i32)))'
        for name, kinds in calls.items()
    )
    return f"""(module {imports}
      (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (memory (export "memory") 2)
      (data (i32.const 512) "note")
      (func $buffer (param i32)
        (i32.store (i32.const 0) (i32.const 1024)) (i32.store (i32.const 4) (local.get 0)))
      (func $hear (param $fd i32) (result i32) (call $buffer (i32.const 65536))
        (drop (call $fd_read (local.get $fd) (i32.const 0) (i32.const 1) (i32.const 8)))
        (i32.load (i32.const 8)))
      (func $say (param $fd i32) (param $size i32) (call $buffer (local.get $size))
        (drop (call $fd_write (local.get $fd) (i32.const 0) (i32.const 1) (i32.const 8))))
      (func $digit (param i32) (i32.store8 (i32.const 1024) (i32.add (local.get 0) (i32.const 48)))
        (call $say (i32.const 1) (i32.const 1)))
      (func $open (param $flags i32) (param $rights i64) (result i32)
        (call $path_open (i32.const 3) (i32.const 0) (i32.const 512) (i32.const 4)
          (local.get $flags) (local.get $rights) (i64.const 0) (i32.const 0) (i32.const 16)))
      (func $sleep (param i64) (i64.store (i32.const 88) (local.get 0))
        (drop (call $poll_oneoff (i32.const 64) (i32.const 128) (i32.const 1) (i32.const 8))))
      (func (export "_start") {body}))""".encode()


ECHO = command("(call $say (i32.const 1) (call $hear (i32.const 0))) (call $exit (i32.const 0))")
COUNT_ENVIRONMENT = command(
    "(drop (call $environ_sizes_get (i32.const 16) (i32.const 20)))"
    "(call $digit (i32.load (i32.const 16)))"
)
READ_NOTE = command(
    "(if (call $open (i32.const 0) (i64.const 2)) (then (call $exit (i32.const 7))))"
    "(call $say (i32.const 1) (call $hear (i32.load (i32.const 16))))"
)
CREATE_NOTE = command("(call $exit (call $open (i32.const 1) (i64.const 64)))")


@wasm_command(command("(loop (call $say (i32.const 1) (i32.const 65536)) (br 0))"))
def babble() -> str: ...


@wasm_command(command("(call $sleep (i64.const 3600000000000))"))
def hibernate() -> None: ...


@wasm_command(command("(call $sleep (i64.const 20000000)) (call $digit (i32.load (i32.const 8)))"))
def nap() -> int: ...


@wasm_command(
    command("(call $say (i32.const 2) (call $hear (i32.const 0))) (call $exit (i32.const 3))")
)
def complain(about: str) -> None: ...
