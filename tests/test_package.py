import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_NAMES = r"from_pretrained|load_model\(|HuggingFaceTB/|microsoft/"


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


def test_a_benchmark_rewrites_only_its_own_rows(tmp_path):
    first, second = "| **a** |\n| 1 |\n", "| **b** |\n| 2 |\n"
    (page := tmp_path / "page.md").write_text(f"Prose\n{table.HEADER}{first}{second}")
    for rows in (again := "| **a** | elsewhere |\n| 3 |\n"), (third := "| **c** |\n"):
        table.write(rows, page)
    assert page.read_text() == f"Prose\n{table.HEADER}{again}{second}{third}"


def as_a_case(path):
    marks = [pytest.mark.hub] if re.search(HUB_NAMES, path.read_text()) else []
    return pytest.param(path, id=path.name, marks=marks)


@pytest.mark.parametrize("page", [as_a_case(x) for x in PAGES if "```python" in x.read_text()])
def test_the_examples_in_the_docs_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


@pytest.mark.parametrize("path", [as_a_case(x) for x in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_the_notebooks_run(path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    kinds = {
        kind for cell in cells for output in cell["outputs"] for kind in output.get("data", ())
    }
    assert kinds & {"image/png", "image/svg+xml"}
    exec("\n".join("".join(cell["source"]) for cell in cells), {})
