"""VeOmni's own trainer, with a tiny MoE whose experts and embeddings can be cut by hand, on CPU ranks."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import cross_entropy, embedding, silu

from tests.frameworks.on_cpu import stand_in_for

_VOCABULARY, _WIDTH, _HIDDEN, _EXPERTS, _TOKENS = 32, 16, 24, 4, 16


@functools.cache
def set_up():
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401  before it can take a stand-in for the package
    from torch.distributed.fsdp import FSDPModule

    stand_in_for("veomni.ops", "veomni.models", "veomni.data")
    stand_in_for("datasets", "timm", "blobfile", "tiktoken", "matplotlib", "pandas", "pyarrow", "wandb")
    torch.cpu.empty_cache = lambda: None
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda module, factor: (
        divide(module, factor),
        # Gloo has no pre-multiplied sum. A mesh of one rank sums nothing, and torch would divide twice there.
        module.set_force_sum_reduction_for_comms(next(module.parameters()).device_mesh.size() > 1),
    )


def _summed_over(group, partial, *inputs):
    """Every rank of the group gives its part of the result for the tokens of all."""
    if group is None:
        return partial(0, *inputs)
    rank, ranks = group.rank(), range(group.size())
    padded = (torch.stack([one * (other == rank) for other in ranks]) for one in inputs)
    return all_reduce(partial(rank, *(all_reduce(one, group=group) for one in padded)), group=group)[rank]


class Embedding(nn.Embedding):
    group = None

    def forward(self, ids):
        def look_up(rank, ids):
            rows = len(self.weight)
            return embedding(ids % rows, self.weight) * (ids // rows == rank)[..., None]

        return _summed_over(self.group, look_up, ids)


class Experts(nn.Module):
    group = None

    def __init__(self):
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(_EXPERTS, _HIDDEN, _WIDTH) / 4)
        self.down_proj = nn.Parameter(torch.randn(_EXPERTS, _WIDTH, _HIDDEN) / 4)

    def forward(self, x, scores):
        def mix(rank, x, scores):
            hidden = silu(torch.einsum("...d,ehd->...eh", x, self.up_proj))
            own = scores.split(len(self.up_proj), -1)[rank]
            return torch.einsum("...eh,edh->...d", hidden * own[..., None], self.down_proj)

        return _summed_over(self.group, mix, x, scores)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.o_proj = nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.gate, self.experts = nn.Linear(_WIDTH, _EXPERTS, bias=False), Experts()

    def forward(self, x):
        hidden = self.o_proj(self.norm(x))
        return x + self.experts(hidden, self.gate(hidden).softmax(-1))


class Model(nn.Module):
    _no_split_modules = ("Block", "Embedding")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed_tokens = Embedding(_VOCABULARY, _WIDTH)
        self.layers = nn.Sequential(Block(), Block())
        self.lm_head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, text):
        logits = self.lm_head(self.layers(self.embed_tokens(text[..., :-1])))
        return cross_entropy(logits.flatten(0, -2), text[..., 1:].flatten())

    def get_parallel_plan(self):
        from veomni.distributed.parallel_plan import ParallelPlan

        plans = {
            "ep": {f"layers.*.experts.{name}": Shard(0) for name in ("up_proj", "down_proj")},
            "emb": {"embed_tokens.weight": Shard(0)},
        }
        return ParallelPlan({name: plan for name, plan in plans.items() if name in self.groups})

    @torch.no_grad()
    def init_weights(self):
        for (name, param), whole in zip(self.named_parameters(), Model().parameters()):
            if group := self._group_of(name):
                whole = whole.chunk(group.size())[group.rank()]
            param.copy_(distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None))

    def _group_of(self, name):
        return getattr(self.get_submodule(name.rpartition(".")[0]), "group", None)

    def whole_weights(self):
        weights = {name: param.detach().full_tensor().clone() for name, param in self.named_parameters()}
        for name, own in weights.items():
            if group := self._group_of(name):
                parts = [torch.empty_like(own) for _ in range(group.size())]
                dist.all_gather(parts, own, group)
                weights[name] = torch.cat(parts)
        return weights


def text_of(step):
    """A row for each rank."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(_VOCABULARY, (dist.get_world_size(), _TOKENS + 1), generator=generator)


@contextlib.contextmanager
def parallel(sizes):
    """`sizes` are those of its extra kinds of parallelism, by name."""
    set_up()
    from veomni.distributed.parallel_state import init_parallel_state, use_parallel_state

    sizes = sizes or {"ep": 1}
    state = init_parallel_state(
        dp_size=dist.get_world_size(),
        device_type="cpu",
        extra_parallel_names=sizes.keys(),
        extra_parallel_sizes=sizes.values(),
        extra_parallel_placement_innermost=[False] * len(sizes),
        name=None,
    )
    with use_parallel_state(state):
        yield


def make_trainer(builder=None, **options):
    """A trainer with `builder` in the place of its `build_optimizer`, and these optimizer options."""
    from veomni.arguments import MixedPrecisionConfig, OptimizerConfig
    from veomni.distributed.parallel_state import get_parallel_state
    from veomni.trainer import base

    with torch.device("meta"):
        model = Model()
    meshes = get_parallel_state().extra_parallel_fsdp_device_mesh
    model.groups = {name: mesh.get_group(name) for name, mesh in meshes.items() if mesh is not None}
    model.embed_tokens.group = model.groups.get("emb")
    for block in model.layers:
        block.experts.group = model.groups.get("ep")

    trainer, config = object.__new__(base.BaseTrainer), OptimizerConfig(**options)
    trainer.args = SimpleNamespace(train_steps=8, train=SimpleNamespace(optimizer=config, num_train_epochs=1))
    trainer.model = base.build_parallelize_model(
        model,
        init_device="meta",
        mixed_precision=MixedPrecisionConfig(enable=False),
        enable_gradient_checkpointing=False,
        enable_forward_prefetch=False,
        muon_expert_zero_comm=config.muon_expert_zero_comm,
    )
    with mock.patch.object(base, "build_optimizer", builder or base.build_optimizer):
        trainer._build_optimizer()
    trainer._build_lr_scheduler()
    return trainer
