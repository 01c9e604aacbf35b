"""Sphinx's settings for `make docs`.

The pages are plain Markdown that must read well in the repository, so they hold no directives.
What a site needs beyond that is added here: the side bar, and pictures of the diagrams.
"""

import hashlib
import re
import shutil
import tomllib
from pathlib import Path

import mermaidx

ROOT = Path(__file__).parents[1]

project = "regrow"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs", "docs/*.md", "examples", "examples/*", "examples/*/README.md"]
myst_heading_anchors = 4  # the anchors that GitHub gives to headings
smartquotes = False  # they would turn the "--" of a flag into a dash
suppress_warnings = ["misc.highlighting_failure"]  # Pygments knows no subquery of PromQL

html_theme = "furo"
html_title = f"regrow {release}"
html_show_copyright = False
html_copy_source = False


def side_bar(readme):
    """The README's table of pages, as one hidden table of contents for each row."""
    for caption, cell in re.findall(
        r"^\| (\w.*?) \| (.*) \|$", readme.split("## The manual")[1], re.M
    ):
        pages = re.findall(r"\]\(([\w/-]+)\.md\)", cell)
        options = [":hidden:", f":caption: {caption}", ""]
        yield "\n".join(["```{toctree}", *options, *pages, "```"])


def picture(app, diagram):
    """Drawn while building, so that a reader's browser fetches no script."""
    name = hashlib.sha256(diagram.encode()).hexdigest()[:16]
    file = Path(app.doctreedir, f"diagram-{name}.svg")
    file.parent.mkdir(parents=True, exist_ok=True)
    svg = mermaidx.render(diagram).svg()
    # At its own size and on white, or it fills the page and its lines vanish in the dark theme.
    width = re.search(r"max-width: ([\d.]+)px", svg)[1]
    svg = svg.replace('width="100%"', f'width="{width}"', 1)
    file.write_text(svg.replace("background-color: transparent", "background-color: white", 1))
    return f"![A diagram](/{file.relative_to(app.srcdir)})"


def adapt(app, page, source):
    text = re.sub(r"(?ms)^```mermaid\n(.*?)^```", lambda found: picture(app, found[1]), source[0])
    if page == root_doc:
        text = "\n\n".join([text, *side_bar(text)])
    elif page.startswith("examples/") and page != "examples/README":
        text = f"---\norphan: true\n---\n{text}"  # reached from the list of examples
    source[0] = text


def add_index(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", adapt)
    app.connect("build-finished", add_index)
