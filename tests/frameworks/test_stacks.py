"""TRL, LLaMA-Factory, axolotl and ms-swift, each as its own command with its own config file."""

import itertools
from pathlib import Path

import pytest
from torch.testing import assert_close

from fused_optim.state.metadata import read_metadata
from tests.frameworks import stacks
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.e2e

LORA = {
    "trl": {"use_peft": True},
    "llamafactory": {"finetuning_type": "lora"},
    "axolotl": {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
    | {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")},  # which need a GPU
    "swift": {"tuner_type": "lora", "lora_dropout": 0},
}
OWN_RATES = [
    ("llamafactory", LORA["llamafactory"] | {"loraplus_lr_ratio": 4}, {0.003, 0.012}),
    ("axolotl", LORA["axolotl"] | {"loraplus_lr_ratio": 4}, {0.003, 0.012}),
    (
        "axolotl",
        {"embedding_lr_scale": 0.5, "lr_groups": [{"name": "up", "modules": ["up_proj"], "lr": 0.001}]},
        {0.003, 0.0015, 0.001},
    ),
    ("swift", LORA["swift"] | {"lorap_lr_ratio": 4}, {0.003, 0.012}),
]
MUON = {"optim_args": "optimizer_type=muon"}


@pytest.fixture(scope="module")
def ranks():
    """These tests start their own processes."""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    stacks.write_inputs(folder)
    return folder


@pytest.fixture
def train(inputs, tmp_path):
    numbers = itertools.count()

    def run(name, lines, resume=None, *, ours=True, ranks=1):
        if resume:
            lines = lines | {"resume_from_checkpoint": resume.halfway}
        output = tmp_path / f"run{next(numbers)}"
        result = stacks.train(name, inputs, output, lines, ours=ours, ranks=ranks)
        assert not (resume and Path(result.halfway).exists()), "it has started again from step 0"
        return result

    return run


def assert_follows(ours, theirs):
    """To float32's rounding over a few steps: a thousandth of one step of the lr."""
    assert_close(ours.losses, theirs.losses, rtol=1e-5, atol=0)
    assert_close(ours.weights, theirs.weights, rtol=0, atol=3e-6)


def rates_of(run):
    return {round(group["initial_lr"], 9) for group in run.optimizer["param_groups"] if group["params"]}


@pytest.mark.parametrize("name", stacks.STACKS)
def test_adamw_follows_the_stacks_own_and_each_resumes_the_other(train, name):
    lines = {"weight_decay": 0.1}
    theirs, ours = train(name, lines, ours=False), train(name, lines)
    assert theirs.losses[-1] < theirs.losses[0]
    assert_follows(ours, theirs)
    assert_follows(train(name, lines, theirs), theirs)
    assert_follows(train(name, lines, ours, ours=False), theirs)


@pytest.mark.parametrize("name", stacks.STACKS)
def test_muon_with_8_bit_state_resumes_to_the_same_bits(train, name):
    lines = MUON | {"optimizer" if name == "axolotl" else "optim": "adamw_8bit", "weight_decay": 0.1}
    unbroken = train(name, lines)
    assert "14 tensors with Muon and 7 tensors with AdamW" in unbroken.printed
    assert unbroken.losses[-1] < unbroken.losses[0]
    assert read_metadata(unbroken.optimizer["param_groups"][0]).options["state_dtype"] == "int8"
    assert_identical(train(name, lines, unbroken).weights, unbroken.weights)


@pytest.mark.parametrize(("name", "lines", "rates"), OWN_RATES)
def test_the_stacks_own_rates_keep_their_meaning(train, name, lines, rates):
    lines = lines | {"weight_decay": 0.1}
    theirs, ours = train(name, lines, ours=False), train(name, lines)
    assert rates_of(theirs) == rates_of(ours) == rates_of(train(name, lines | MUON)) == rates
    assert_follows(ours, theirs)
    assert_follows(train(name, lines, ours, ours=False), theirs)


def test_a_lora_run_without_decay_goes_back_to_trls_optimizer(train):
    lines = LORA["trl"] | {"lora_dropout": 0}
    ours = train("trl", lines)
    assert_follows(train("trl", lines, ours, ours=False), ours)


def test_polora_is_chosen_in_optim_args_and_resumes_to_the_same_bits(train):
    lines = LORA["trl"] | {"lora_dropout": 0, "optim_args": "optimizer_type=muon,algorithm=polora"}
    unbroken = train("trl", lines)
    assert "tensors with PoLoRA" in unbroken.printed
    assert_identical(train("trl", lines, unbroken).weights, unbroken.weights)


@pytest.mark.parametrize("name", ["trl", "llamafactory"])
def test_the_launcher_runs_under_torchrun(train, name):
    lines = {"ddp_backend": "gloo"}
    assert_follows(train(name, lines, ranks=2), train(name, lines, ours=False, ranks=2))
    unbroken = train(name, lines | MUON, ranks=2)
    assert_identical(train(name, lines | MUON, unbroken, ranks=2).weights, unbroken.weights)


def test_axolotls_optim_args_can_hold_rules(train):
    options = {"optimizer_type": "muon", "rules": [{"pattern": "embed|lm_head", "lr_scale": 2}]}
    assert rates_of(train("axolotl", {"optim_args": options})) == {0.003, 0.006}


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("trl", {"optim": "adafactor"}, "optim='adafactor' asks for a different optimizer"),
        ("llamafactory", {"use_muon": True}, "has made its own Muon"),
        ("axolotl", {"optimizer": "muon"}, "optimizer: muon selects one of axolotl's own"),
        ("axolotl", {"optim_args": {"optimiser_type": "muon"}}, "Did you mean 'optimizer_type'"),
        ("swift", {"use_galore": True}, "use_galore contradicts"),
    ],
)
def test_what_cannot_keep_its_meaning_raises_before_training(inputs, tmp_path, name, lines, message):
    process = stacks.start(name, inputs, tmp_path / "run", lines, ours=True)
    assert process.returncode
    assert message in process.stdout, process.stdout[-6000:]
    assert not list(tmp_path.rglob("checkpoint-*"))


def test_the_trainers_tests_pass_on_the_oldest_transformers(tmp_path):
    files = sorted(map(str, stacks.ROOT.glob("tests/integrations/test_hugging_face*.py")))
    command = ["-m", "pytest", "-q", "--tb=short", "--basetemp", str(tmp_path / "tests"), *files]
    process = stacks.run_python("oldest", command, tmp_path)
    assert process.returncode == 0, process.stdout[-6000:]
