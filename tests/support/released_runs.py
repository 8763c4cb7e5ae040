"""Small runs that cover every algorithm, precision mode and way of building, and the writer of their fixture.

Before a release is changed, `python -m tests.support.released_runs COMMIT` records what it saves. The
programs here stand for users' unchanged ones, so add runs and never edit one.
"""

import contextlib
import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import fused_optim as fo
from tests.support import checkpoints, public_objects
from tests.support.fixtures import FIXTURES
from tests.support.modes import BF16, FP16, FP32, INT8
from tests.support.ranks import Ranks

STEPS = 3  # the layer that starts frozen is unfrozen after the first


class Network(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed = nn.Embedding(6, width)
        self.attention = nn.MultiheadAttention(width, 2, bias=False)
        self.up = nn.Linear(width, 12)
        self.down = nn.Linear(12, width, bias=False)
        self.head = nn.Linear(width, 6, bias=False)
        for number, param in enumerate(self.parameters()):
            param.data.copy_(wave(param, number) / 4)


def wave(like, number):
    """Values without a pattern, which no version of torch's generator can change."""
    positions = torch.arange(like.numel(), dtype=torch.float64).view(like.shape)
    return torch.sin((positions + 3) ** 2 * 0.37 + number).float()


def halved(batch):
    return batch / 2


def _by_dimensions(model):
    matrices, others = (
        [p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False)
    )
    return [{"params": matrices}, {"params": others, "use_muon": False}]


def _two_children(model, **options):
    matrices, others = (group["params"] for group in _by_dimensions(model))
    return fo.MultiOptimizer(model, {"a": fo.Muon(matrices, **options), "b": fo.AdamW(others, **options)})


def _with_rules(model, **options):
    rules = [
        {"pattern": "up", "lr_scale": 2, "max_grad_norm": 0.5},
        {"pattern": "embed", "betas": (0.8, 0.9)},
    ]
    mup = fo.MuP(width=8, base_width=4)
    return fo.build_optimizer(model, optimizer_type="muon", rules=rules, mup=mup, **options)


def _config(name):
    return fo.OptimizerConfig(optimizer=name, total_training_steps=9, lr_warmup_steps=2, lr_warmup_init=1e-4)


def _built(*positional, **fixed):
    return lambda model, **options: fo.build_optimizer(model, *positional, **fixed, **options)


def _muon(**fixed):
    return lambda model, **options: fo.Muon(model, **fixed, **options)


ALGORITHMS = {
    "adamw": lambda model, **options: fo.AdamW(model.named_parameters(), **options),
    "amsgrad": lambda model, **options: fo.AdamW(model.parameters(), amsgrad=True, **options),
    "adamw-hyperball": _built(hyperball=True),
    "muon": _muon(),
    "normuon": _muon(algorithm="normuon"),
    "per-head": _muon(per_head=True),
    "hyperball": _muon(hyperball=True),
    "sinkhorn": _built(optimizer_type="muon", rules=[{"pattern": "embed|head", "algorithm": "sinkhorn"}]),
    "average": _muon(ema_decay=0.9, cautious_weight_decay=True),
    "function": _muon(orthogonalize_fn=halved),
}
WAYS = {
    "groups": lambda model: fo.Muon(_by_dimensions(model)),
    "children": _two_children,
    "model": _muon(max_grad_norm=1.0, skip_above_median=3.0, track_norms=True),
    "route": lambda model: fo.Muon(model.parameters(), route=True),
    "builder": _built(),
    "builder-without-decay": _built(optimizer_type="muon", decay_vectors=False),
    "rules": _with_rules,
    "config-adam": _config("adam").build_optimizer,
    "config-muon": _config("muon").build_optimizer,
}
MODES = [
    (dtype, master, state)
    for dtype, masters in [
        (FP32, [None]),
        (BF16, [None, "float32", "remainder", "stochastic"]),
        (FP16, [None, "float32", "stochastic"]),
    ]
    for master in masters
    for state in (None, FP32, BF16, INT8)
]
FEWER_MODES = [(FP32, None, None), (BF16, None, None), (BF16, "remainder", INT8), (FP16, "float32", BF16)]


class Run(NamedTuple):
    """A program. Its `history` is "plain", "marked", "unfrozen" or "added"."""

    build: object
    dtype: torch.dtype
    options: dict
    history: str = "plain"

    def start(self):
        model = Network().to(self.dtype)
        if self.history == "marked":
            model.up.weight._no_weight_decay = model.embed.weight._no_weight_decay = True
        model.up.requires_grad_(self.history not in ("unfrozen", "added"))
        return model, self.build(model, **self.options)

    def unfreeze(self, model, optimizer):
        model.up.requires_grad_(True)
        if self.history == "added":
            optimizer.add_param_group({"params": list(model.up.parameters()), "lr": 0.02})


def _runs():
    for name, build in ALGORITHMS.items():
        for dtype, master, state in MODES if name in ("adamw", "muon") else FEWER_MODES:
            label = "-".join(map(str, (name, dtype, master, state))).replace("torch.", "")
            yield label, Run(build, dtype, {"master_weights": master, "state_dtype": state})
    for name, build in WAYS.items():
        has_model = name not in ("groups", "children")
        for history in ("plain", "marked", "unfrozen", "added") if has_model else ("plain",):
            yield f"{name}-{history}", Run(build, BF16 if "config" in name else FP32, {}, history)


RUNS = dict(_runs())


def step(model, optimizer, number):
    for index, param in enumerate(model.parameters()):
        if param.requires_grad:
            grad = wave(param, 10 * number + index).to(param.dtype)
            if hasattr(param, "placements"):
                grad = dist.tensor.distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
    optimizer.step()
    optimizer.zero_grad()


def whole_weights(model):
    return {
        name.removeprefix("module."): getattr(param, "full_tensor", param.clone)().detach()
        for name, param in model.named_parameters()
    }


def start_sharded(layout, name):
    model = Network()
    if layout == "fsdp2":
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),))), _config(name)
    return nn.parallel.DistributedDataParallel(model), _config(name)


SHARDED = [(layout, name) for layout in ("fsdp2", "ddp") for name in ("adam", "muon")]


def _write_run(run, folder):
    model, optimizer = run.start()
    for number in range(STEPS):
        if number == 1:
            run.unfreeze(model, optimizer)
        step(model, optimizer, number)
    folder.mkdir()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "saved.pt")
    (folder / "pickle").write_bytes(pickle.dumps((model, optimizer)))
    for form in ("nested", "flat"):
        checkpoints.save(model, optimizer, folder / form, flat=form == "flat")
    step(model, optimizer, STEPS)
    torch.save(whole_weights(model), folder / "next.pt")


def write_sharded(root):
    """Under DDP, 3e09dbd's config shards the state by ZeRO-1."""
    os.chdir(root)
    for layout, name in SHARDED:
        model, config = start_sharded(layout, name)
        optimizer, folder = config.build_optimizer(model), Path(f"{layout}-{name}")
        for number in range(STEPS):
            step(model, optimizer, number)
        checkpoints.save(model, optimizer, folder / "nested")
        torch.save(optimizer.state_dict(), folder / f"rank{dist.get_rank()}.pt")
        before = whole_weights(model)
        step(model, optimizer, STEPS)
        after = whole_weights(model)
        if dist.get_rank() == 0:
            torch.save({"before": before, "after": after}, folder / "weights.pt")


def _write_others(root):
    from tests.support.hugging_face import llama, trainer_of

    objects = public_objects.make()
    pickles = {name: pickle.dumps(value) for name, value in objects.items()}
    states = {"scheduler": objects["a scheduler"][2].state_dict()}
    results = {name: use(objects[name]) for name, use in public_objects.USES.items()}
    states["loss scaler"] = objects["a loss scaler"].state_dict()
    torch.save({"pickles": pickles, "states": states, "results": results}, root / "objects.pt")
    for name in ("adamw", "muon"):
        with tempfile.TemporaryDirectory() as output:
            trainer = trainer_of(llama(layers=1), output, {"optimizer_type": name})
            trainer.train()
            (root / f"trainer-{name}").mkdir()
            for file in ("optimizer.pt", "scheduler.pt", "model.safetensors", "trainer_state.json"):
                (root / f"trainer-{name}" / file).write_bytes(Path(output, "checkpoint-4", file).read_bytes())
            torch.save(whole_weights(trainer.model), root / f"trainer-{name}" / "final.pt")


def write(commit):
    with (
        tarfile.open(FIXTURES / f"runs_{commit}.tar.xz", "x:xz") as archive,
        tempfile.TemporaryDirectory() as root,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(os.chdir, os.getcwd())
        os.chdir(root)  # a distributed checkpoint records the path that it was given
        for name, run in RUNS.items():
            _write_run(run, Path(name))
        _write_others(Path())
        ranks = Ranks(2)
        stack.callback(ranks.stop)
        ranks.run(write_sharded, root=root)
        archive.add(".")


if __name__ == "__main__":
    from tests.support import released_runs  # so that pickles and ranks find the functions by this name

    released_runs.write(*sys.argv[1:])
