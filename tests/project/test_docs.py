"""Runs the manual's code blocks, each page's in order, with the names that its prose takes for granted."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fused_optim
from fused_optim.demo.model import GPT
from tests.support.ranks import Ranks

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("fused_optim", "kernels", "csrc", "tests", "bench", "examples", "docs")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def a_gpt():
    def untied(width):
        return GPT(8, width, layers=1, heads=width // 32)

    model = untied(64)
    model.head.weight = model.tokens.weight
    return {"model": model, "MyModel": untied, "batches": torch.randint(256, (5, 4, 9)), "device": "cpu"}


def a_llama():
    from accelerate import Accelerator
    from lightning import LightningModule
    from transformers import Trainer, TrainingArguments

    from tests.support.hugging_face import llama

    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 4))]
    given = {
        "model": llama(layers=3),
        "dataset": dataset,
        "Trainer": Trainer,
        "LightningModule": LightningModule,
    }
    return given | {
        "args": TrainingArguments(".", max_steps=2, use_cpu=True),
        "accelerator": Accelerator(cpu=True),
    }


def two_kinds_of_parameters():
    layer = nn.Linear(4, 4)
    return {"hidden_matrices": [layer.weight], "the_rest": [layer.bias]}


def a_mesh():
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))
    return a_gpt() | {"fully_shard": fully_shard, "mesh": mesh}


def a_checkpoint():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = a_gpt()["model"]
    dcp.save(
        {"optimizer": get_optimizer_state_dict(model, fused_optim.Muon(model))}, checkpoint_id="step-1000"
    )
    return {"model": model}


GIVEN = {
    "checkpoints": a_checkpoint,
    "groups": a_llama,
    "lora": a_llama,
    "recipes": a_llama,
    "trainers": a_llama,
    "optimizers": two_kinds_of_parameters,
    "sharding": a_mesh,
    "upgrading": a_checkpoint,
}


def run_page(page, folder):
    os.chdir(folder)
    names = {"__name__": "manual"}
    if page.stem not in ("README", "tutorial"):  # whose blocks must run as they are
        names |= {name: getattr(fused_optim, name) for name in fused_optim.__all__}
        names |= {"torch": torch, **GIVEN.get(page.stem, a_gpt)()}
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

    hydra, actor = (
        OmegaConf.create(*blocks(ROOT / f"docs/{page}.md", "yaml")) for page in ("trainers", "verl")
    )
    model, verl = a_gpt()["model"], actor.optim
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
