"""Checks the order of the library's folders, their sizes, import cycles and the names of types.

Imports inside functions and under TYPE_CHECKING count too. Usage: layers.py [CHECKOUT]
"""

import ast
import importlib.util
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# Each layer imports only from those before it, and so does each of the sub-packages listed.
LAYERS = {
    "storage": [],
    "actors": ["mail", "durable", "topics", "machines", "event_sourcing"],
    "supervision": [],
    "workflows": [
        *("store", "streams", "replay", "admission", "execution", "engine"),
        *("wasm", "graphs", "schedules", "subscriptions", "pipelines"),
    ],
    "runtime": [],
}
# The files directly in a folder, and what they must not know of.
FORBIDDEN = {
    "actors": ("regrow.actors.mail.", "regrow.actors.durable."),
    "actors/mail": ("regrow.actors.cell.",),
}
# Types that share a name, and why. A name that starts with an underscore stays in its file.
SHARED_NAMES = {
    "Call": "regrow.testing has a public one",
    "Database": "regrow.sqlalchemy has a public one",
    "Node": "a graph's is public",
    "Scheduler": "a protocol, and the one class that has it",
}
LARGEST_CYCLE = 10
LARGEST_FOLDER = 25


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


def type_names(source: bytes) -> Iterator[str]:
    for node in ast.parse(source).body:
        match node:
            case ast.ClassDef(name) | ast.AnnAssign(ast.Name(name), ast.Name("TypeAlias")):
                if not name.startswith("_") and name not in SHARED_NAMES:
                    yield name


def out_of_order(file: Path, name: str) -> str | None:
    layer, folder = file.parts[0], file.parent.as_posix()
    top, second, third, *_ = [*name.split("."), "", ""]
    if layer not in LAYERS:
        return None
    if top in LAYERS:
        return f"it is installed as regrow.{name}"
    allowed = list(LAYERS)[: list(LAYERS).index(layer) + 1]
    if top == "regrow" and second not in allowed:
        return f"{layer} may import only from {', '.join(allowed)}"
    if f"{name}.".startswith(FORBIDDEN.get(folder, ())):
        return f"the files of {folder} must not depend on it"
    order, own = LAYERS[layer], file.parts[1]
    if (top, second) == ("regrow", layer) and own in order:
        if third in order[order.index(own) + 1 :]:
            return f"{layer}/{own} comes before {layer}/{third}"
    return None


def library(root: Path) -> dict[str, Path]:
    """Its files by the names under which they are imported, or would be."""
    files = {}
    for folder in (*(root / layer for layer in LAYERS), root / "src" / "regrow"):
        for path in sorted(folder.rglob("*")):
            inside = path.relative_to(folder).parts
            linked = folder.name == "regrow" and inside[0] in LAYERS
            if path.is_file() and not linked and "__pycache__" not in inside:
                parts = ("regrow", *(() if folder.name == "regrow" else [folder.name]), *inside)
                name = ".".join(parts).removesuffix(".py").removesuffix(".__init__")
                files[name] = path.relative_to(root)
    return files


def cycles(graph: dict[Path, set[Path]]) -> set[frozenset[Path]]:
    """Each largest group of files that all reach each other."""
    reached = {}
    for start in graph:
        reached[start], waiting = set(), [start]
        while waiting:
            new = graph[waiting.pop()] - reached[start]
            reached[start] |= new
            waiting += new
    groups = (frozenset(f for f in reached[file] if file in reached[f]) for file in graph)
    return {group for group in groups if len(group) > 1}


def problems(root: Path, files: dict[str, Path]) -> Iterator[str]:
    sources = {name: file for name, file in files.items() if file.suffix == ".py"}
    for layer in LAYERS:
        if not any(file.parts[0] == layer for file in sources.values()):
            yield f"{layer}: no Python files to check"
    graph: dict[Path, set[Path]] = {file: set() for file in sources.values()}
    types: dict[str, Path] = {}
    for module, file in sources.items():
        for name in type_names((root / file).read_bytes()):
            if types.setdefault(name, file) != file:
                yield f"{file}: {types[name]} has a type named {name} too"
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        for line, name in imports((root / file).read_bytes(), package):
            if why := out_of_order(file, name):
                yield f"{file}:{line}: imports {name}, but {why}"
            elif target := sources.get(name) or sources.get(name.rpartition(".")[0]):
                graph[file].add(target)
    for cycle in sorted(map(sorted, cycles(graph))):
        listed = ", ".join(map(str, cycle))
        if len({file.parent for file in cycle}) > 1:
            yield f"An import cycle crosses folders: {listed}"
        elif len(cycle) > LARGEST_CYCLE:
            yield f"An import cycle has {len(cycle)} files, over {LARGEST_CYCLE}: {listed}"
    for folder, count in Counter(file.parent for file in files.values()).items():
        if count > LARGEST_FOLDER:
            yield f"{folder} holds {count} files, and the most is {LARGEST_FOLDER}"


def main(root: Path) -> int:
    files = library(root)
    found = list(problems(root, files))
    print("\n".join(found) or f"The layers are in order in {len(files)} files.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent))
