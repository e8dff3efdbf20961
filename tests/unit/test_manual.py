"""The manual says all that the code can say, and its links lead somewhere."""

import importlib
import re

import pytest

from dra_driver.problems import Reason
from tests.rig.fetch.cache import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])


def test_the_troubleshooting_page_lists_every_reason_and_no_other():
    for package in ("controller", "dra_driver", "kubelet_plugin"):
        for file in (CHECKOUT / package).rglob("*.py"):
            if re.search(r"^class \w+\(Reason\)", file.read_text(), re.MULTILINE):
                importlib.import_module(".".join(file.relative_to(CHECKOUT).with_suffix("").parts))
    page = (CHECKOUT / "docs/troubleshooting.md").read_text()

    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)

    listed = {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}
    assert listed == {member.value for kind in Reason.__subclasses__() for member in kind}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)

    assert broken == []


def test_the_readme_links_every_page():
    readme = (CHECKOUT / "README.md").read_text()

    assert [it.name for it in CHECKOUT.glob("docs/*.md") if f"docs/{it.name}" not in readme] == []
