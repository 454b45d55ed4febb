import re

import nbformat
import nbutils
import pytest

from tests.helpers import ROOT
from tools.commands import find_notebooks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(path):
    if path.suffix == ".ipynb":
        return "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    return path.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda path: path.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {})


def test_the_api_lists_every_public_name_on_a_page_that_describes_it():
    rows = re.findall(
        r"^\| (?:\[\w+\]\((\S+)\) )?\| (`.*?) \|", text_of(ROOT / "docs" / "api.md"), re.MULTILINE
    )
    listed, page = [], None
    for link, names in rows:
        page = link or page
        for name in re.findall(r"`(\w+)`", names):
            assert re.search(rf"\b{name}\b", text_of(ROOT / "docs" / page)), f"{page} lacks {name}"
            listed.append(name)
    assert sorted(listed) == sorted(nbutils.__all__)


@pytest.mark.parametrize("page", [*PAGES, *find_notebooks()], ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_readme_lists_every_notebook():
    assert re.findall(r"^\| \[.*?\(notebooks/(\S+)\)", text_of(PAGES[0]), re.MULTILINE) == [
        path.name for path in find_notebooks()
    ]
