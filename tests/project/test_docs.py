"""Runs each page's code blocks in order, as a reader would paste them, and checks the pages' links."""

import os
import re
from pathlib import Path

import pytest
import torch

import fused_optim
from tests.support.models import mlp
from tests.support.ranks import Ranks

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("fused_optim", "kernels", "csrc", "tests", "bench", "examples", "docs")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def run_page(page, folder):
    os.chdir(folder)
    names = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pytest.fixture(scope="module")
def process():
    """With a process group, and a working folder, of its own."""
    pool = Ranks(1)
    yield pool
    pool.stop()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.e2e
def test_the_code_runs(process, page, tmp_path):
    process.run(run_page, page=page, folder=tmp_path)


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(fused_optim.__all__)


def test_the_contents_list_every_page():
    linked = set(re.findall(r"\]\((\w+\.md)\)", (ROOT / "docs/contents.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")} - {"contents.md"}


def test_every_source_file_that_the_manual_names_exists():
    sources = [str(path) for folder in FOLDERS for path in (ROOT / folder).rglob("*.*")]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|h|cpp))`", page.read_text()):
            assert any(source.endswith(f"/{name}") for source in sources), f"{page.name}: {name}"


def test_the_yaml_builds_optimizers():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    hydra, actor = (OmegaConf.create(*blocks(ROOT / f"docs/{page}.md", "yaml")) for page in ("hydra", "verl"))
    model, verl = mlp(), actor.optim
    assert instantiate(hydra, params=model.parameters()).state_dtype == torch.int8
    optimizer = getattr(fused_optim, verl.optimizer)(model.parameters(), **verl.override_optimizer_config)
    assert {group["use_muon"] for group in optimizer.param_groups} == {True, False}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor and target.name != "api.md":  # whose anchors mkdocs makes, and checks
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
