"""A graph as a Mermaid flowchart."""

from collections.abc import Sequence

from regrow.actors.machines.chart import mermaid_text
from regrow.workflows.graphs.layout import StoredNode


def flowchart(nodes: Sequence[StoredNode]) -> str:
    ids = {node.name: f"n{number}" for number, node in enumerate(nodes)}
    lines = ["flowchart TD"]
    for node in nodes:
        notes = {"join": node.join != "all" and node.join, "else": node.fallback, "undo": node.undo}
        parts = [node.name, *(f"{what}: {value}" for what, value in notes.items() if value)]
        label = '"' + "<br/>".join(map(mermaid_text, parts)) + '"'
        lines.append(f"    {ids[node.name]}" + (f"[[{label}]]" if node.workflow else f"[{label}]"))
    for node in nodes:
        lines += [f"    {ids[parent]} --> {ids[node.name]}" for parent in node.parents]
        if node.when is not None:
            lines.append(f"    {ids[node.when]} -. when .-> {ids[node.name]}")
    return "\n".join([*lines, ""])
