"""Every Python example in the manual runs, and every relative link in it resolves."""

import re
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[1]
PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OPTIONAL_MODULES = ("onnx", "dask", "distributed", "torch")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE_PATTERN.findall(page.read_text(encoding="utf-8")):
        for module_name in OPTIONAL_MODULES:
            if re.search(rf"^(import|from) {module_name}\b", example, re.MULTILINE):
                pytest.importorskip(module_name)
        exec(compile(example, str(page), "exec"), namespace)
    assert len(namespace) > 2, "the examples defined nothing"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    link_targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in link_targets if not (page.parent / target).exists()] == []
