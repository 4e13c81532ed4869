import re
from collections import Counter

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(filter(find_python_blocks, PAGES)), ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, and their own assertions are the checks."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in find_python_blocks(page):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


def test_index_links_to_every_page():
    index = ROOT / "docs/index.md"
    expected = {page.name for page in index.parent.glob("*.md")} - {index.name}
    assert not expected - set(re.findall(r"\]\(([\w-]+\.md)", read_page(index)))


def test_each_generated_block_appears_once():
    """The block `cpu` describes the machine, and contains no measurement."""
    pattern = re.compile(r"^<!-- (?!end |cpu )([\w-]+) -->$", re.MULTILINE)
    counts = Counter(name for page in PAGES for name in pattern.findall(read_page(page)))
    assert counts and not [name for name, count in counts.items() if count > 1]


def test_files_and_classes_in_the_architecture_page_exist():
    text = re.sub(r"^```.*?^```", "", read_page(ROOT / "docs/architecture.md"), flags=re.S | re.M)
    directories = [ROOT, ROOT / "sdekern", ROOT / "sdekern/diffusers/pipelines"]
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.h|\.cuh))`", text)
    missing = [path for path in paths if not any((root / path).exists() for root in directories)]
    assert paths and not missing

    source = "\n".join(map(read_page, (ROOT / "sdekern").rglob("*.py")))
    references = re.findall(r"`([A-Z][a-z]\w+)(?:\.(\w+))?`", text)
    assert references
    for class_name, method_name in references:
        assert re.search(rf"^class {class_name}\b", source, re.MULTILINE), class_name
        assert not method_name or f"def {method_name}(" in source, method_name
