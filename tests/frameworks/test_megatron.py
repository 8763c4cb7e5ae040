import functools
import itertools
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fused_optim
from fused_optim import AdamW, Muon, MuP, OptimizerConfig, clip_grad_norm_
from tests.frameworks.megatron_on_cpu import backward, gather, gpt, needs_0_21, set_up
from tests.support.checkpoints import shared_folder
from tests.support.models import by_name

pytestmark = pytest.mark.ranks

LAYOUTS = {
    "dp": {},
    "tp": {"tp": 2},
    "zero": {"scatters": True},
    "tp+zero": {"tp": 2, "scatters": True},
    "tp+pp": {"tp": 2, "pp": 2},
    "pp+zero": {"pp": 2, "scatters": True},
    "moe": {"etp": 1},
    "ep+zero": {"ep": 2, "etp": 1, "scatters": True},
    "ep+etp": {"tp": 2, "ep": 2, "etp": 2},
    "tp,ep": {"tp": 2, "ep": 2, "etp": 1},
}
MUON = {"optimizer": "muon", "muon_tp_mode": "duplicated", "muon_extra_scale_factor": 0.2}


def start(
    layout,
    build=fused_optim.get_megatron_optimizer,
    schedule=None,
    dtype=torch.float32,
    wrapping=None,
    **options,
):
    chunk = gpt(**LAYOUTS[layout], dtype=dtype, **wrapping or {})
    from megatron.core import optimizer, optimizer_param_scheduler

    given = {"lr": 0.01, "min_lr": 0.001, "weight_decay": 0.1, "clip_grad": 0.5, "adam_eps": 1e-4}
    given |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
    config = optimizer.OptimizerConfig(
        use_distributed_optimizer=chunk.ddp_config.use_distributed_optimizer, **given | options
    )
    built = (build or optimizer.get_megatron_optimizer)(config, [chunk])
    chunk.config.grad_scale_func = built.scale_loss
    schedule = schedule or optimizer_param_scheduler.OptimizerParamScheduler
    return chunk, built, schedule(built, 0.002, 0.01, 0.001, 1, 8, "cosine", 0.05, 0.1, 8, "linear")


def train(run, steps):
    chunk, optimizer, scheduler = run
    norms = []
    for step in steps:
        optimizer.zero_grad()
        backward(chunk, step)
        is_done, norm, _ = optimizer.step()
        scheduler.step(int(is_done))
        norms.append(norm and float(norm))
    if chunk.ddp_config.overlap_param_gather:  # as Megatron's loop does before it reads the weights
        chunk.start_param_sync(force_sync=True)
    return norms, gather(chunk.module)


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("dp", "moe", "tp,ep")])
def test_adamw_follows_megatrons_and_the_schedulers_change_places(layout):
    decoupled = {"decoupled_lr": 0.02, "decoupled_min_lr": 0.0}
    theirs = train(start(layout, None, fused_optim.OptimizerParamScheduler, **decoupled), range(3))
    assert min(theirs[0]) > 0.5  # so each step clips
    assert_close(train(start(layout, **decoupled), range(3)), theirs)


def test_its_default_config_is_taken():
    chunk = gpt()
    from megatron.core.optimizer import OptimizerConfig as Megatrons

    (group, *_) = fused_optim.get_megatron_optimizer(Megatrons(), [chunk]).param_groups
    assert (group["betas"], group["eps"], group["weight_decay"]) == ((0.9, 0.999), 1e-8, 0.01)


EXACT_MUON = MUON | {"muon_fp32_matmul_prec": "highest"}


@needs_0_21
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("dp", EXACT_MUON | {"muon_scalar_optimizer": "lion", "lion_beta1": 0.5}),
        ("tp", EXACT_MUON | {"muon_tp_mode": "auto"}),
        ("tp", EXACT_MUON | {"muon_split_qkv_per_head": True}),
        ("zero", {"rmsnorm_weight_decay_mult": 20.0, "wrapping": {"norm": "RMSNorm"}}),
    ],
    ids=["muon+lion", "muon", "per_head", "rmsnorm"],
)
def test_its_newer_fields_mean_what_they_do_there(layout, options):
    def theirs(config, chunks):
        from megatron.core.optimizer import get_megatron_optimizer

        chunks[0].module.embedding.position_embeddings.weight.use_muon = False  # as no embedding has it here
        return get_megatron_optimizer(config, chunks)

    assert_close(train(start(layout, **options), range(3)), train(start(layout, theirs, **options), range(3)))


@needs_0_21
def test_a_norm_above_its_threshold_skips_the_step():
    results = []
    for build in (None, fused_optim.get_megatron_optimizer):
        chunk, optimizer, _ = start("zero", build, grad_norm_skip_threshold=0.1)
        before = gather(chunk.module)
        backward(chunk, 0)
        with warnings.catch_warnings(action="ignore"):
            is_done, norm, _ = optimizer.step()
        results.append((is_done, float(norm)))
        torch.testing.assert_close(gather(chunk.module), before, rtol=0, atol=0)
    assert_close(*results)


def test_its_marks_on_a_weight_are_honoured_or_named():
    chunk = gpt()
    from megatron.core.optimizer import OptimizerConfig as Megatrons

    weight, name = (
        chunk.module.decoder.layers[0].mlp.linear_fc1.weight,
        "decoder.layers.0.mlp.linear_fc1.weight",
    )
    weight.use_muon = False
    has_muon = by_name(fused_optim.get_megatron_optimizer(Megatrons(**MUON), [chunk]), "use_muon")
    assert (has_muon[name], has_muon[name.replace("fc1", "fc2")]) == (False, True)
    weight.grad_norm_group = "mtp"
    with pytest.raises(ValueError, match=f"{name}: Megatron clips this parameter by a separate norm"):
        fused_optim.get_megatron_optimizer(Megatrons(), [chunk])


@pytest.mark.parametrize("layout", ["tp", "ep+etp", "tp,ep"])
def test_muon_follows_a_step_on_the_gathered_tensors(layout):
    chunk, optimizer, _ = start(layout, **MUON)
    whole = {name: nn.Parameter(value) for name, value in gather(chunk.module).items()}
    (fused,) = [group for group in optimizer.param_groups if group.get("split")]
    assert (fused["split"], fused["interleaved"], fused["nesterov"]) == ((8, 4, 4), True, False)
    like = {re.sub(r"\d+\.", "", name): g for g in optimizer.param_groups for name in g["param_names"]}
    groups = [
        like[re.sub(r"\d+\.", "", name)] | {"params": [p], "param_names": [name]} for name, p in whole.items()
    ]
    plain = Muon(groups, max_grad_norm=0.5)
    for step in range(2):
        backward(chunk, step)
        for name, gradient in gather(chunk.module, lambda param: param.main_grad).items():
            whole[name].grad = gradient
        plain.step()
        assert optimizer.step()[1] == pytest.approx(plain.grad_norm.item())
    assert_close(gather(chunk.module), whole)


def with_rules_and_mup(config, chunks):
    mup, rules = MuP(width=16, base_width=8), [{"pattern": "proj", "lr_scale": 2}]
    mup.scale_tied_logits(chunks)
    return fused_optim.get_megatron_optimizer(config, chunks, split_fused=True, mup=mup, rules=rules)


@functools.cache
def trained(layout):
    run = start(layout, with_rules_and_mup, **MUON)
    result = train(run, range(3))
    lrs = by_name(run[1], "lr")  # under Megatron's own scheduler
    assert lrs["decoder.layers.0.self_attention.linear_proj.weight"] == pytest.approx(
        2 * lrs["decoder.layers.0.self_attention.linear_qkv.weight"]
    )
    return result


@pytest.mark.parametrize("layout", ["tp+zero", "tp+pp", "ep+zero"])
def test_muon_follows_the_unsharded_run(layout):
    assert_close(trained(layout), trained("moe" if "ep" in layout else "dp"))


def checkpoint(run, is_loading=False, metadata=None):
    chunk, optimizer, scheduler = run
    model = chunk.module.sharded_state_dict(metadata={"dp_cp_group": chunk.dp_cp_group})
    return {
        "model": model,
        "optimizer": optimizer.sharded_state_dict(model, is_loading, metadata=metadata),
        "scheduler": scheduler.state_dict(),
    }


@pytest.mark.parametrize(
    ("saver", "loader", "dtype", "options"),
    [
        ("tp+zero", "tp+zero", torch.bfloat16, MUON),
        ("ep+zero", "ep+zero", torch.bfloat16, {}),
        ("tp+pp", "tp+pp", torch.float16, {"initial_loss_scale": 2**20, "hysteresis": 1}),
        ("tp+pp", "zero", torch.float32, MUON),
    ],
)
def test_a_resume_from_its_distributed_checkpoint(saver, loader, dtype, options):
    first = start(saver, dtype=dtype, **options)
    from megatron.core import dist_checkpointing

    norms, _ = train(first, range(8 if dtype == torch.float16 else 2))
    assert norms[-1]
    assert (norms[0] is None) == (dtype == torch.float16)
    with shared_folder() as folder:
        dist_checkpointing.save(checkpoint(first), folder)
        expected = train(first, range(8, 10))
        second = start(loader, dtype=dtype, **options)
        loaded = dist_checkpointing.load(checkpoint(second, is_loading=True), folder)
    for part, key in zip((second[0].module, *second[1:]), ("model", "optimizer", "scheduler")):
        part.load_state_dict(loaded[key])
    exact = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    (exact if saver == loader else assert_close)(train(second, range(8, 10)), expected)


@pytest.mark.parametrize("layout", ["tp+zero", "ep+etp", "tp+pp"])
def test_the_builders_and_bare_parameters_give_one_norm(layout):
    (expected,), _ = train(start(layout, None), [0])
    chunk = gpt(**LAYOUTS[layout])
    groups = chunk.module.pg_collection
    given = {"process_group": groups.dp_cp, "pipeline_group": groups.pp, "tensor_parallel_group": groups.tp}
    given |= {"expert_parallel_group": groups.ep}
    for build in (
        lambda: OptimizerConfig(lr=0).build_optimizer([chunk]),
        lambda: AdamW(chunk.parameters(), 0, max_grad_norm=1, **given),
    ):
        backward(chunk, 0)
        (optimizer := build()).step()
        assert optimizer.grad_norm.item() == pytest.approx(expected)
    backward(chunk, 0)
    assert clip_grad_norm_(chunk.parameters(), 1, **given).item() == pytest.approx(expected)


def test_shards_without_their_group_are_refused():
    chunk = gpt(tp=2)
    backward(chunk, 0)
    with pytest.raises(ValueError, match="Pass that group as tensor_parallel_group"):
        Muon([chunk.module.decoder.layers[0].mlp.linear_fc1.weight])
    with pytest.raises(ValueError, match="Pass that group as tensor_parallel_group"):
        AdamW(chunk.parameters(), max_grad_norm=1).step()
    with pytest.raises(ValueError, match="Set it to 'duplicated'"):
        start("tp", optimizer="muon", muon_tp_mode="blockwise")


def test_mup_draws_each_shard_and_expert_anew():
    model = gpt(**LAYOUTS["ep+etp"]).module
    torch.manual_seed(0)
    MuP().initialize(model)
    weights = [value for name, value in gather(model).items() if "0.mlp" in name and "fc1" in name]
    assert len(torch.cat(weights).unique(dim=0)) == 4 * 48


@pytest.mark.parametrize("style", ["constant", "linear", "cosine", "inverse-square-root", "WSD"])
def test_the_scheduler_is_megatrons(style):
    set_up()
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    def run(kind, wsd_steps, wsd_style):
        groups = [{}, {"max_lr": 5e-3}, {"min_lr": 0, "wd_mult": 0.5}, {"start_wd": 0.2, "end_wd": 0.3}]
        arguments = 1e-5, 1e-3, 1e-4, 4, 20, style, 0.0, 0.1, 15, "cosine"
        optimizer, values = SimpleNamespace(param_groups=groups), []
        scheduler = kind(optimizer, *arguments, wsd_decay_steps=wsd_steps, lr_wsd_decay_style=wsd_style)
        for scheduler.num_steps in range(24):
            scheduler.step(0)
            values += [scheduler.get_wd(), scheduler.max_lr, *map(scheduler.get_lr, groups)]
            values += [group[key] for group in groups for key in ("lr", "weight_decay")]
        return values

    for wsd in itertools.product((5, 18), ("linear", "exponential")):
        assert run(fused_optim.OptimizerParamScheduler, *wsd) == pytest.approx(
            run(OptimizerParamScheduler, *wsd)
        )


@pytest.mark.parametrize(
    "given", [{"decay_vectors": True}, {"rules": [{"pattern": "norm", "weight_decay": 0.01}]}]
)
def test_our_decay_arguments_count_beside_its_config(given):
    chunk = gpt()
    from megatron.core.optimizer import OptimizerConfig as Megatrons

    optimizer = fused_optim.get_megatron_optimizer(Megatrons(lr=0.01), [chunk], pg_collection=None, **given)
    assert by_name(optimizer, "weight_decay")["decoder.final_layernorm.weight"] == 0.01
