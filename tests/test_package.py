import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import llamas

ROOT = Path(__file__).parent.parent


def test_importing_loads_no_heavy_library():
    code = "import sys, jaxcache, interop; print(*{'flax', 'torch', 'orbax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@llamas.needs_hub
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_examples_in_the_docs_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


@llamas.needs_hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_the_notebooks_run(path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    kinds = {
        kind for cell in cells for output in cell["outputs"] for kind in output.get("data", ())
    }
    assert kinds & {"image/png", "image/svg+xml"}
    exec("\n".join("".join(cell["source"]) for cell in cells), {})
