import re
import runpy
from pathlib import Path

import pytest

from samestep.configs.load import load

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_pages_are_current():
    for page, text in runpy.run_path(str(ROOT / "tools/make_reference.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "run: python tools/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_load(page):
    text = page.read_text("utf-8")
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", text, flags=re.S)):
        assert (target := page.parent / link if link else page).exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"
    for block in re.findall(r"```yaml\n(.*?)```", text, re.S):
        Path("block.yaml").write_text(block, "utf-8")
        load("block.yaml")
