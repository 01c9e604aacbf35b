"""Writes docs/api.md from the signatures and docstrings of the public names: `make reference`."""

import ast
import functools
import importlib
import inspect
import re
import sys
import textwrap
import typing
from pathlib import Path

import regrow
import regrow.dashboard
import regrow.sqlalchemy
import regrow.testing
import regrow.transactional

PAGE = Path(__file__).with_name("api.md")
MODULES = (regrow, regrow.testing, regrow.dashboard, regrow.sqlalchemy, regrow.transactional)
SLOW_MODULE = "regrow.pydantic_ai"  # its import takes seconds, so quick tests leave it out
# The first prefix that fits a name's own module gives its section.
SECTIONS = {
    "regrow.runtime": "The runtime",
    "regrow.actors.topics": "Topics and pipelines",
    "regrow.workflows.subscriptions": "Topics and pipelines",
    "regrow.workflows.pipelines": "Topics and pipelines",
    "regrow.actors.machines": "State machines and event sourcing",
    "regrow.actors.event_sourcing": "State machines and event sourcing",
    "regrow.actors": "Actors",
    "regrow.storage.codec": "The runtime",
    "regrow.storage.encryption": "The runtime",
    "regrow.supervision": "Supervision",
    "regrow.workflows": "Workflows",
    "regrow.testing": "regrow.testing",
    "regrow.dashboard": "regrow.dashboard",
    "regrow.sqlalchemy": "regrow.sqlalchemy",
    "regrow.transactional": "regrow.transactional",
    "regrow.pydantic_ai": "regrow.pydantic_ai",
}
ORDER = ["The runtime", "Actors", "Supervision", "Workflows"]
SPECIAL = ("__init__", "__call__", "__aenter__", "__enter__", "__aiter__")
# Users are given these, and never call their constructors.
HANDLES = (
    "Context Flow Node Portal Ref Run Step StepReceipt SupervisorRef TopicRef Workflow".split()
)
# Users only construct these. Their other members are for another library to call.
PLUGINS = ("RegrowDurability",)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def all_modules():
    return (*MODULES, importlib.import_module(SLOW_MODULE))


@functools.cache
def statements(module):
    return ast.parse(inspect.getsource(importlib.import_module(module))).body


def name_of(node):
    return getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_")


def definitions(module, name):
    """The module that defines `name`, as `module` sees it, and the statements that do."""
    if found := [node for node in statements(module) if name_of(node) == name]:
        return module, found
    for node in ast.walk(ast.Module(statements(module), [])):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return definitions(node.module, name)
    raise LookupError(f"{module} has no {name}")


def code(text):
    """Without the quotes of forward references, and the marks on type variables."""
    text = re.sub(r"(: |-> )'([A-Za-z][^']*)'", r"\1\2", text)
    return re.sub(r"\b_([A-Z])(_co)?\b", r"\1", text)


def signature(node, name):
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return code(f"{name}: {ast.unparse(node.returns)}")
    arguments = re.sub(r"^(self|cls)\b(: [^,]*)?(, /)?(, )?", "", ast.unparse(node.args))
    arguments = re.sub(r"(: [^=]*)=", r"\1 = ", arguments)
    returns = "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    waits = "async " * isinstance(node, ast.AsyncFunctionDef)
    return code(f"{waits}{name}({arguments}){returns}")


def wrapped(signature, indent=""):
    """With a line for each parameter, if it does not fit on one."""
    if len(signature) <= 96:
        return indent + signature
    name, parameters, returns = re.fullmatch(r"([^(]*)\((.*)\)( -> .*)?", signature).groups("")
    lines = re.split(r", (?=\*|/|\w+: )", parameters)
    text = "\n".join([f"{name}(", *(f"    {line}," for line in lines), f"){returns}"])
    return textwrap.indent(text, indent)


def field(node):
    return code(ast.unparse(node))


def prose(nodes):
    return next(filter(None, map(ast.get_docstring, nodes)), "")


def members(cls):
    """The statements of each public member. Those of a private base count as its own."""
    found = {}
    for base in reversed(cls.__mro__):
        if base is cls or (base.__module__.startswith("regrow.") and not is_public(base)):
            body = definitions(base.__module__, base.__name__)[1][0].body
            for name in dict.fromkeys(map(name_of, body)):
                if not name.startswith("_") or name in SPECIAL:
                    inherited = found.get(name, [])  # for its docstring
                    found[name] = [node for node in body if name_of(node) == name] + inherited
    return {"__init__": found["__init__"]} if cls.__name__ in PLUGINS else found


def is_public(cls):
    return any(getattr(module, cls.__name__, None) is cls for module in all_modules())


def describe_class(cls, node):
    bases = ", ".join(base.__name__ for base in cls.__bases__ if is_public(base))
    lines, methods = [f"class {cls.__name__}" + f"({bases})" * bool(bases)], []
    for name, nodes in members(cls).items():
        first = nodes[0]
        if isinstance(first, ast.AnnAssign):
            lines.append(f"    {field(first)}")
        elif name == "__init__":
            lines += [wrapped(signature(first, name), "    ")] * (cls.__name__ not in HANDLES)
        elif isinstance(first, FUNCTIONS) and (prose(nodes) or name not in SPECIAL):
            text = textwrap.indent(prose(nodes), "  ")
            methods.append(f"- `{signature(first, name)}`" + f"\n\n{text}" * bool(text))
    return ["```python\n" + "\n".join(lines) + "\n```", prose([node]), *methods]


def describe(name, value, nodes):
    if isinstance(nodes[0], ast.ClassDef):
        return describe_class(value, nodes[0])
    if isinstance(nodes[0], ast.AnnAssign):
        return [f"```python\n{field(nodes[0])}\n```"]
    lines = [wrapped(signature(node, name)) for node in nodes[:-1] or nodes]  # or its overloads
    return ["```python\n" + "\n".join(lines) + "\n```", prose(nodes)]


def options_and_choices(text):
    """The source of the TypedDicts and Literal aliases that the signatures in `text` name."""
    names = set(re.findall(r"(?:[:|>] |\[)(?=([A-Z]\w+))", text))
    found = {}
    homes = {definitions(module.__name__, name)[0] for module in MODULES for name in module.__all__}
    for module in sorted(homes):
        for name in names & vars(sys.modules[module]).keys():
            value = getattr(sys.modules[module], name)
            if typing.is_typeddict(value) or typing.get_origin(value) is typing.Literal:
                home, (node,) = definitions(module, name)
                found[name] = ast.get_source_segment(inspect.getsource(sys.modules[home]), node)
    return [found[name] for name in sorted(found) if f"### {name}\n" not in text]


def render():
    sections = {title: [] for title in (*ORDER, *SECTIONS.values(), "Errors")}
    for module in all_modules():
        for name in module.__all__:
            value, (home, nodes) = getattr(module, name), definitions(module.__name__, name)
            if isinstance(value, type) and issubclass(value, Exception):
                title = "Errors"
            else:
                title = next(title for at, title in SECTIONS.items() if home.startswith(at))
            sections[title] += [f"### {name}", *describe(name, value, nodes)]
    parts = [part for title, body in sections.items() for part in (f"## {title}", *body)]
    groups = "\n\n".join(options_and_choices("\n".join(parts)))
    parts += [
        "## Options and choices",
        "These names stand in the signatures above, and cannot be imported.",
        f"```python\n{groups}\n```",
    ]
    opening = (
        "# API reference\n\nEverything public is imported from `regrow`, `regrow.testing` or"
        " `regrow.dashboard`, and those of\n`regrow.sqlalchemy`, `regrow.transactional` and"
        " `regrow.pydantic_ai`. Every other module is private.\n`make reference` writes this page"
        " from the docstrings."
    )
    return "\n\n".join(filter(None, [opening, *parts])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
