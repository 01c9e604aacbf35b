"""Draws the README's chart, as SVG: one small bar chart for each workload that peers ran."""

from xml.sax.saxutils import escape

from benchmarks.catalog import WORKLOADS

_COLUMNS, _WIDTH, _HEIGHT, _LABEL, _BAR, _ROW = 4, 250, 140, 78, 118, 19
_NAMES = {"baseline": "Task + Queue", "dbos": "DBOS", "langgraph": "LangGraph", "erlang": "Erlang"}


def _short(rate):
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if rate >= size:
            return f"{rate / size:.3g}{suffix}"
    return f"{rate:.0f}"


def _panel(name, rates):
    unit = escape(WORKLOADS[name].unit)
    yield f'<text y="14" class="title">{escape(name)} <tspan class="unit">{unit}/s</tspan></text>'
    for row, (subject, rate) in enumerate(sorted(rates.items(), key=lambda each: -each[1])):
        y, length = 26 + row * _ROW, max(1.0, _BAR * rate / max(rates.values()))
        style = "ours" if subject == "regrow" else "peer"
        yield f'<text y="{y + 11}">{escape(_NAMES.get(subject, subject))}</text>'
        yield f'<rect x="{_LABEL}" y="{y}" width="{length:.1f}" height="14" class="{style}"/>'
        yield f'<text x="{_LABEL + length + 4:.1f}" y="{y + 11}">{_short(rate)}</text>'


def draw(results):
    panels = {
        name: {
            who: found["rate"] for who, found in subjects.items() if not who.startswith("regrow ")
        }
        for name, subjects in results.items()
        if not WORKLOADS[name].postgres and any(peer in subjects for peer in WORKLOADS[name].peers)
    }
    width, height = _COLUMNS * _WIDTH + 16, -(-len(panels) // _COLUMNS) * _HEIGHT + 16
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        "<title>Throughput of regrow and its peers. Longer is faster.</title>",
        "<style>text{font:11px sans-serif;fill:#24292f}.title{font-size:13px;font-weight:600}",
        ".unit{font-size:11px;font-weight:400;fill:#656d76}.ours{fill:#1a7f37}.peer{fill:#afb8c1}",
        '</style><rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, (name, rates) in enumerate(panels.items()):
        x, y = 16 + index % _COLUMNS * _WIDTH, 12 + index // _COLUMNS * _HEIGHT
        lines += [f'<g transform="translate({x} {y})">', *_panel(name, rates), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
