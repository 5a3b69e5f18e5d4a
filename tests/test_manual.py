import re
import runpy
from pathlib import Path

import pytest

from samestep.configs.load import load

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def test_the_generated_pages_are_current():
    for page, text in runpy.run_path(str(ROOT / "tools/make_reference.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "run: python tools/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_load(page):
    text = page.read_text("utf-8")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for block in re.findall(r"```yaml\n(.*?)```", text, re.S):
        Path("block.yaml").write_text(block, "utf-8")
        load("block.yaml")
