"""Fails if a library folder imports from one that comes after it.

Imports inside functions and under TYPE_CHECKING count too. Usage: layers.py [CHECKOUT]
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["storage", "actors", "supervision", "workflows", "runtime"]


def imports(source: bytes, package: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from ((node.lineno, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from ((node.lineno, f"{base}.{alias.name}") for alias in names)
            case ast.Call(args=[ast.Constant(str(name)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield node.lineno, name


def problem(layer: str, name: str) -> str | None:
    top, second, *_ = [*name.split("."), ""]
    if top in LAYERS:
        return f"it is installed as regrow.{name}"
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    if top == "regrow" and second not in allowed:
        return f"{layer} may import only from {', '.join(allowed)}"
    return None


def main(root: Path) -> int:
    problems, checked = [], 0
    for layer in LAYERS:
        paths = sorted((root / layer).rglob("*.py"))
        if not paths:
            problems.append(f"{layer}: no Python files to check")
        for path in paths:
            checked += 1
            relative = path.relative_to(root)
            package = ".".join(["regrow", *relative.parent.parts])
            for line, name in imports(path.read_bytes(), package):
                if why := problem(layer, name):
                    problems.append(f"{relative}:{line}: imports {name}, but {why}")
    print("\n".join(problems) or f"The layers are in order in {checked} files.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent))
