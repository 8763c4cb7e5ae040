"""μP in depth, on models whose branches are torch's own or are named."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from fused_optim import MuP, build_optimizer, coordinate_check
from fused_optim.demo.model import GPT
from tests.support.layouts import mesh
from tests.support.models import Moe, by_name
from tests.support.tensors import assert_identical, through_a_file

pytestmark = pytest.mark.filterwarnings("error:.*(μP|MuP)")

DEPTHS = {"depth": 6, "base_depth": 2}
MUP, BRANCHES = MuP(**DEPTHS), ["attention_out", "mlp"]
WINDOWS = torch.arange(10).view(2, 5)


def gpt(width=8, layers=2):
    torch.manual_seed(0)
    return GPT(4, width, layers, heads=2).double()


def scaled(model, mup=MUP, branches=BRANCHES):
    mup.scale_residuals(model, branches=branches)
    return model


def folded(model, pattern=r"attention_out|mlp\.3"):
    """The oracle has no hook, and a third of each branch's last weights."""
    for name, param in model.named_parameters():
        if re.search(pattern, name):
            param.data /= 3
    return model


@pytest.mark.parametrize(
    "branches", [BRANCHES, r"attention_out|mlp\.3", [re.compile(r"^blocks\.\d+\.mlp$"), r"\.attention_out"]]
)
def test_named_branches_are_scaled_once(branches):
    model = gpt()
    for again in (branches, branches, None):
        assert MUP.scale_residuals(model, branches=again) == 1 / 3
        torch.testing.assert_close(model(WINDOWS), folded(gpt())(WINDOWS))
    assert_identical(scaled(model, MuP(depth=2, base_depth=2), None)(WINDOWS), gpt()(WINDOWS))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_torchs_transformer_is_scaled_on_its_fast_path_too(norm_first, is_training):
    model = nn.Transformer(8, 2, 2, 2, 16, 0.0, batch_first=True, norm_first=norm_first).train(is_training)
    oracle, x = folded(copy.deepcopy(model), "out_proj|linear2"), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    MUP.scale_residuals(model)
    with torch.no_grad():
        torch.testing.assert_close(model(x, x, **masks), oracle(x, x, **masks))


@pytest.mark.parametrize(
    ("branches", "message"),
    [
        (None, r"blocks\.0: scale_residuals does not know the branches of the class Block.*branches=\["),
        ([], "found no residual block"),
        (["mlp", "attention_ou"], "'attention_ou' matches the end of no module's name.*attention_out"),
        (["mlp", "("], "branches: "),
        (["mlp", 3], "branches: the pattern must be a string"),
        (["mlp", "mlp.3"], r"blocks\.0\.mlp\.3 is inside blocks\.0\.mlp"),
    ],
)
def test_bad_branches_change_nothing(branches, message):
    with pytest.raises(ValueError, match=message):
        MUP.scale_residuals(model := gpt(), branches=branches)
    assert_identical(model(WINDOWS), gpt()(WINDOWS))


class Rewritten(nn.TransformerEncoderLayer):
    def forward(self, x):
        return x + self.linear2(self.linear1(x))


def stack(*kinds):
    return nn.ModuleDict({"layers": nn.ModuleList(kind(4, 2, 4) for kind in kinds)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MuP(depth=4), "depth and base_depth go together"),
        (lambda: MuP(depth=4, base_depth=0), "base_depth must be an integer of at least 1"),
        (lambda: MuP(width=4, base_width=2, spectral=True), "spectral=True contradicts"),
        (lambda: MuP(spectral=False), "spectral=False needs"),
        (lambda: scaled(gpt(), MuP()), "needs a MuP with depth and base_depth"),
        (lambda: scaled(scaled(gpt()), branches="mlp"), "contradicts an earlier call.*attention_out"),
        (
            lambda: scaled(stack(nn.TransformerEncoderLayer, Rewritten), branches=None),
            "layers.1: .*Rewritten",
        ),
        (lambda: scaled(stack(nn.TransformerEncoderLayer), branches="out_proj"), "is never called"),
        (lambda: scaled(stack(nn.TransformerEncoderLayer), branches="layers"), "is never called"),
        (lambda: scaled(stack(nn.TransformerEncoderLayer), branches="layers.0"), "is a whole block"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("width", "without_depth", "growth"),
    [
        ({}, None, 1),
        ({"spectral": True}, MuP(), 1),
        ({"width": 32, "base_width": 8}, MuP(width=32, base_width=8), 4),
        ({"base_model": gpt(8, 1)}, MuP(base_model=gpt(8, 1)), 4),
    ],
)
def test_depth_changes_only_adams_eps_inside_the_blocks(rule, width, without_depth, growth):
    model = scaled(gpt(32), MuP(**width, **DEPTHS))
    deep = build_optimizer(model, optimizer_type=rule, weight_decay=0.1, mup=width | DEPTHS)
    plain = build_optimizer(gpt(32), optimizer_type=rule, weight_decay=0.1, mup=without_depth)
    for option in ("lr", "weight_decay"):
        assert by_name(deep, option) == by_name(plain, option)
    for name, eps in by_name(plain, "eps").items():
        is_adams = rule == "adamw" or model.get_parameter(name).ndim == 1
        divisor = 3 * growth if name.startswith("blocks") and is_adams else 1
        assert by_name(deep, "eps")[name] == pytest.approx(eps / divisor, abs=0), name


def test_blocks_need_no_numbers():
    model = nn.ModuleDict({"embed": nn.Linear(4, 4), "first": gpt().blocks[0], "head": nn.Linear(4, 4)})
    eps = by_name(build_optimizer(scaled(model), eps=3.0, mup=MUP), "eps")
    assert eps == {name: 1 if name.startswith("first") else 3 for name, _ in model.named_parameters()}


def test_an_optimizer_warns_of_residuals_without_its_multiplier():
    with pytest.warns(UserWarning, match=r"need a multiplier of 0\.333.*scale_residuals"):
        build_optimizer(gpt(), mup=MUP)
    with pytest.warns(UserWarning, match=r"attention_out.* needs a multiplier of 0\.5"):
        build_optimizer(scaled(gpt()), mup=MuP(depth=4, base_depth=2))
    build_optimizer(gpt(), mup=MuP(depth=2, base_depth=2))


def test_depth_alone_leaves_tied_logits_as_they_are():
    build_optimizer(model := scaled(Moe(tied=True), branches="experts"), mup=MUP)
    assert MUP.scale_tied_logits(model) == 1


@pytest.mark.parametrize("carry", [lambda saved: saved, through_a_file])
def test_a_state_dict_loads_only_into_a_model_with_the_same_multiplier(carry):
    (model := scaled(gpt())).blocks[0].attention_out.weight.data.normal_()
    saved = carry(model.state_dict())
    assert list(saved) == list(gpt().state_dict())
    (same := scaled(gpt())).load_state_dict(saved)
    assert_identical(same(WINDOWS), model(WINDOWS))
    for other in (gpt(), scaled(gpt(), MuP(depth=4, base_depth=2)), scaled(gpt(), branches="mlp")):
        with pytest.raises(
            RuntimeError, match=r"multiplies the residual branches by 0\.333.*scale_residuals"
        ):
            other.load_state_dict(saved, strict=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_multiplier_as_its_own(clone):
    other = clone(model := scaled(gpt()))
    scaled(model, MuP(depth=2, base_depth=2))
    torch.testing.assert_close(other(WINDOWS), folded(gpt())(WINDOWS))
    torch.testing.assert_close(scaled(other)(WINDOWS), folded(gpt())(WINDOWS))
    with pytest.raises(RuntimeError, match="scale_residuals"):
        gpt().load_state_dict(other.state_dict())


def assert_has_the_oracles_gradients(model):
    oracle, device = folded(gpt()), next(model.parameters()).device
    model(WINDOWS.to(device)).backward()
    oracle(WINDOWS).backward()
    for param, (name, expected) in zip(model.parameters(), oracle.named_parameters(), strict=True):
        grad = getattr(param.grad, "full_tensor", param.grad.clone)().cpu()
        torch.testing.assert_close(
            grad * (3 if re.search(r"attention_out|mlp\.3", name) else 1), expected.grad
        )


def checkpointed(model):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1].mlp = checkpoint_wrapper(model.blocks[1].mlp)
    return model


def test_activation_checkpointing_before_or_after():
    assert_has_the_oracles_gradients(scaled(checkpointed(gpt())))
    assert_has_the_oracles_gradients(scaled(checkpointed(scaled(gpt()))))


@pytest.mark.slow
def test_a_compiled_model_is_one_graph():
    assert_has_the_oracles_gradients(scaled(torch.compile(gpt(), backend="aot_eager", fullgraph=True)))


@pytest.mark.ranks
@pytest.mark.parametrize("is_scaled_first", [False, True])
def test_fsdp2_before_or_after(is_scaled_first):
    model, shards = scaled(gpt()) if is_scaled_first else gpt(), mesh(dp=-1)
    for module in (model.blocks[0].mlp, *model.blocks, model):
        fully_shard(module, mesh=shards)
    assert_has_the_oracles_gradients(model if is_scaled_first else scaled(model))
    assert by_name(build_optimizer(model, eps=3.0, mup=MUP), "eps")["blocks.1.qkv.weight"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "lr"), [("adamw", 2**-9), ("muon", 2**-5)])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_residual_stream_moves_alike_at_every_depth_only_with_the_multiplier(rule, lr, is_scaled):
    def build(depth):
        model, mup = GPT(8, 32, depth, heads=2), MuP(depth=depth, base_depth=2 if is_scaled else depth)
        mup.initialize(scaled(model, mup))
        return model, build_optimizer(model, lr, optimizer_type=rule, mup=mup)

    batches = torch.randint(16, (4, 16, 9))
    check = coordinate_check(build, GPT.__call__, batches, depths=(2, 16), steps=3, seeds=2)
    assert list(check.changes) == ["tokens", "blocks[-1]", "norm", "head"]
    assert check.spread < 1.6 if is_scaled else check.spread > 3, check
