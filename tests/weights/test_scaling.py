import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fused_optim import AdamW, Muon
from fused_optim.demo.model import Block
from tests.support.families import MLA, tiny
from tests.support.modes import every_mode, saved
from tests.support.targets import CPU


@every_mode
def test_many_small_scalings_add_up_in_every_mode(dtype, options):
    param = CPU.param(2, 2000, dtype=dtype)
    optimizer, start = Muon([param], 0, ns_steps=0, **options), param.detach().float().clone()
    for _ in range(50):
        optimizer.step()
        optimizer.scale_weight_(param, torch.tensor([1, 0.9998]))
    assert torch.equal(param[0], start[0])
    found = next(iter(saved(optimizer, "master_param")), param.detach()).float()[1]
    is_stochastic = options.get("master_weights") == "stochastic"
    assert (found @ start[1] / start[1].square().sum()).item() == pytest.approx(
        0.9998**50, abs=1e-3 if is_stochastic else 1e-5
    )


def test_scalings_between_two_steps_draw_new_noise():
    param = nn.Parameter(torch.ones(1000, dtype=torch.bfloat16))
    optimizer = AdamW([param], master_weights="stochastic")
    for _ in range(100):
        optimizer.scale_weight_(param, 0.999)
    assert param.max() < 1
    assert param.float().mean().item() == pytest.approx(0.999**100, abs=3e-3)


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (torch.ones(4), r"has shape \(4,\)"),
        (torch.ones(3, 4, 1), "has shape"),
        (torch.nan, "finite"),
        ("2", "a number"),
    ],
)
def test_a_bad_factor_is_refused_by_name(factor, message):
    param = CPU.param(3, 4)
    with pytest.raises(ValueError, match=f"w: factor.*{message}"):
        AdamW([("w", param)]).scale_weight_(param, factor)


def test_a_stranger_and_hyperball_are_refused():
    optimizer = AdamW([("w", param := CPU.param(3, 4))], hyperball=True)
    with pytest.raises(ValueError, match=r"w: hyperball=True keeps .* would undo"):
        optimizer.scale_weight_(param, 2)
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.scale_weight_(param.detach(), 2)


def max_logits(model):
    """By layer, from the queries and keys that the model really hands to attention."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    found = {}

    def attend(module, query, key, value, mask, scaling, **others):
        keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        found[module] = (query @ keys.mT * scaling).tril().amax((0, 2, 3))
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **others)

    transformers.AttentionInterface.register("measured", attend)
    model.config._attn_implementation = "measured"
    with torch.no_grad():
        model(torch.arange(16)[None])
    return found


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "changes", "sharing", "options"),
    [
        ("llama", {"attention_bias": True}, 1, {"alpha": 0.3}),
        ("llama", {"num_key_value_heads": 2}, 2, {}),
        ("deepseek_v3", MLA | {"q_lora_rank": 8}, 1, {}),
        ("deepseek_v3", MLA | {"q_lora_rank": None}, 1, {"alpha": 0.8}),
        ("gpt2", {}, 1, {}),
        ("phi3", {"num_key_value_heads": 2}, 2, {"interleaved": False}),
        ("gpt_neox", {}, 1, {"interleaved": True}),
    ],
)
def test_qk_clip_brings_each_heads_largest_logit_to_the_threshold(family, changes, sharing, options):
    model = tiny(family, **changes)
    ((layer, before),) = max_logits(model).items()
    largest, weights = before.view(-1, sharing).amax(1, keepdim=True), copy.deepcopy(model.state_dict())
    threshold, optimizer = largest.mean().item(), Muon(model)
    optimizer.qk_clip_({layer: before}, threshold, **options)
    expected = before.view(-1, sharing) * (threshold / largest).clamp(max=1)
    assert_close(max_logits(model)[layer], expected.flatten(), rtol=1e-4, atol=0)
    changed = sum(
        (param != weights[name]).view(len(param), -1).any(1).sum()
        for name, param in layer.named_parameters(
            prefix=next(n for n, m in model.named_modules() if m is layer)
        )
        if "bias" not in name
    )
    if family == "llama":  # Q's and K's rows in the heads that were clipped, and nothing else
        assert changed == (largest > threshold).sum() * (sharing + 1) * 8


def test_qk_clip_leaves_v_and_overflowed_heads_alone():
    block = Block(16, 4)
    before = block.qkv.weight.detach().clone()
    AdamW(block.parameters()).qk_clip_(
        {block: torch.tensor([400, 50, torch.inf, torch.nan])}, interleaved=False
    )
    factors = torch.tensor([[0.5, 1, 1, 1], [0.5, 1, 1, 1], [1, 1, 1, 1]]).repeat_interleave(4)
    assert torch.equal(block.qkv.weight, before * factors[:, None])


def test_what_qk_clip_cannot_be_sure_of_is_refused_with_nothing_changed():
    good, block, normed = nn.MultiheadAttention(16, 4), Block(16, 4), Block(16, 4)
    normed.q_norm, model = nn.RMSNorm(4), nn.ModuleList([good, block, normed])
    optimizer, before, large = (
        AdamW(model.parameters()),
        good.in_proj_weight.detach().clone(),
        torch.full((4,), 400.0),
    )
    for layer, maxima, options, message in [
        (block, large, {}, "Pass interleaved=False"),
        (block, large[:3], {"interleaved": False}, "do not fit 3 maxima"),
        (block, large[None], {}, "a vector"),
        (normed, large, {}, "q_norm, which would undo"),
        (block.mlp, large, {}, "were not found"),
        (Block(16, 4), large, {}, "qkv.weight is not one of this optimizer's"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.qk_clip_({good: large, layer: maxima}, **options)
    assert torch.equal(good.in_proj_weight, before)


def test_a_weight_is_found_after_the_groups_have_changed():
    first, second = params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = AdamW(params)
    optimizer.scale_weight_(second, 2)
    del optimizer.param_groups[0]["params"][0]
    optimizer.scale_weight_(second, 3)
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.scale_weight_(first, 2)
    assert [first.tolist(), second.tolist()] == [[1, 1], [6, 6]]
