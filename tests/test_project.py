"""The manual's promises, and the shape of the code."""

import ast
import re

import pytest

from tests.support.paths import PAGES, ROOT

README = (ROOT / "README.md").read_text()
STAGES = (
    "errors writing signature formats tfgraph ir ops rewrite precision runtime samples verify engine serve export "
    "trt_convert cli __init__"
).split()


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r".*bin/pytest.*", README)
    assert set(command.split(" && ")) <= set((ROOT / ".ci" / "run").read_text().splitlines())


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if page.parent.name == "docs" and f"(docs/{page.name})" not in README] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], name


def test_imports_follow_the_pipeline():
    package = ROOT / "src" / "graphkiln"
    for path in package.rglob("*.py"):
        stage = STAGES.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("graphkiln"):
                used = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names} & set(STAGES)
                assert all(STAGES.index(each) <= stage for each in used), f"{path} imports {node.module}"
