"""The manual's code runs, its links lead somewhere, and its reference is whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import numfuse as nf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A comment before a block can say what it needs that this test lacks, such as a GPU.
BLOCK = re.compile(r"(<!-- needs: .*? -->\s*)?```python\n(.*?)```", re.DOTALL)


def snippets(page):
    return [code for needs, code in BLOCK.findall(page.read_text()) if not needs]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def runnable(page):
    """The wheel of pygraphviz, which draws a profile's page, loads the system's X11 and GLib."""
    draws = any("to_html" in code for code in snippets(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.system] if draws else [])


@pytest.mark.parametrize("page", [runnable(page) for page in PAGES if snippets(page)])
def test_a_page_s_snippets_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(["import numpy as np, numfuse as nf", *snippets(page)]))
    environment = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_index_has_every_page():
    index = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in index] == []


@pytest.mark.parametrize("module", ["", "backends", "nn", "optim", "random", "tree"])
def test_the_reference_has_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert set((getattr(nf, module) if module else nf).__all__) - words == set()
