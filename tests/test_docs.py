"""Runs the Python examples of the manual, page by page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def assert_stated_values(block, names):
    """Check each `print(table)  # term: about 0.05` to one unit of its last digit."""
    for table, term, value in re.findall(
        r"^print\((.*)\)  # (\S+): about ([-+]?\d+\.\d+)", block, flags=re.M
    ):
        (estimate,) = eval(table, names).query("term == @term", local_dict={"term": term}).estimate
        assert estimate == pytest.approx(float(value), abs=10.0 ** -len(value.partition(".")[2]))


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in find_examples(page):
        if "__main__" in block:
            Path("script.py").write_text(block, encoding="utf-8")
            subprocess.run([sys.executable, "script.py"], check=True, timeout=300)
        else:
            exec(compile(block, str(page), "exec"), names)
            assert_stated_values(block, names)
    assert "ek" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
