"""The documentation's examples run, and its links lead somewhere."""

import re

import pytest

import xpu_ops
from tests.pages import PAGES, code_blocks
from tests.support import ROOT
from xpu_ops import ipex
from xpu_ops.ipex._missing import SUBSTITUTES


def examples(page):
    """Without the server's client, which tests/commands/test_serve.py runs."""
    return [block for block in code_blocks(page, "python") if "OpenAI(" not in block]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.hub] * ("HuggingFaceTB/" in "".join(examples(page))))
        for page in PAGES
        if examples(page) and page.name != "fine-tuning.md"  # which tests/commands/test_fine_tuning.py runs
    ],
)
def test_examples_run(page, device):
    namespace = {}
    for example in examples(page):
        # They are written for an Intel GPU.
        exec(compile(example.replace('"xpu"', f'"{device}"'), page.name, "exec"), namespace)
    assert "xpu_ops" in namespace or "ipex" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    fusions = [*ipex.llm.functional.__all__, *ipex.llm.modules.__all__, "llm.optimize"]
    for names, page in (xpu_ops.__all__, "api.md"), (fusions, "migrating.md"):
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if not re.search(rf"`(ipex\.)?{name}\(", text)] == []


def test_the_migration_guide_lists_what_ipex_lacks():
    text = (ROOT / "docs" / "migrating.md").read_text()
    assert [name for name in SUBSTITUTES if f"`{name}`" not in text] == []
