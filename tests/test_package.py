import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_importing_loads_no_heavy_library():
    code = "import sys, jaxcache, interop; print(*{'flax', 'torch', 'orbax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_the_readmes_training_line_is_from_an_example_that_runs():
    (line,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert line in (ROOT / "docs/train.md").read_text()


def test_the_api_reference_is_current():
    api = runpy.run_path(ROOT / "docs/api.py")
    assert api["PAGE"].read_text(encoding="utf-8") == api["page"](), "run: python docs/api.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / (path or page.name)).read_text()
        headings = (re.sub(r"[^\w -]", "", x.lower()) for x in re.findall(r"(?m)^#+ (.*)", text))
        assert anchor in {"", *(heading.replace(" ", "-") for heading in headings)}, path


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name
)
def test_the_examples_in_the_docs_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_the_notebooks_run(path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    kinds = {
        kind for cell in cells for output in cell["outputs"] for kind in output.get("data", ())
    }
    assert kinds & {"image/png", "image/svg+xml"}
    exec("\n".join("".join(cell["source"]) for cell in cells), {})
