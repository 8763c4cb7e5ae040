"""One small model under each kind of parallelism, trained on the same global batches."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from fused_optim import MuP, build_optimizer
from tests.support.ranks import device

WIDTH, EXPERTS, VOCABULARY, BATCH = 8, 4, 11, 16
MAX_NORM = 0.1  # low enough to clip every step


@functools.cache
def mesh(**sizes):
    """A size of -1 takes the remaining ranks."""
    shape = torch.empty(dist.get_world_size()).view(*sizes.values()).shape
    return init_device_mesh(device().type, tuple(shape), mesh_dim_names=tuple(sizes))


def full(tensor):
    tensor = tensor.detach().to(device())  # NCCL cannot gather what has been offloaded
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Experts(nn.Module):
    """Every expert sees every token. Under expert parallelism, tokens travel to the experts and back."""

    ep_mesh = None

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(0.3 * torch.randn(EXPERTS, 16, WIDTH))
        self.down = nn.Parameter(0.3 * torch.randn(EXPERTS, WIDTH, 16))

    def forward(self, x):
        if self.ep_mesh is None:
            return (x @ self.up.mT).tanh() @ self.down.mT
        up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (self.up, self.down))
        tokens = DTensor.from_local(x, self.ep_mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])
        results = DTensor.from_local((tokens @ up.mT).tanh() @ down.mT, self.ep_mesh, [Shard(0)])
        return results.redistribute(placements=[Shard(1)]).to_local()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.wide = nn.Linear(WIDTH, 18)  # 18 rows divide neither 4 ranks nor 8
        self.narrow = nn.Linear(18, WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts()
        self.scale = nn.Linear(WIDTH, 1, bias=False)  # one row, so most shards are empty

    def forward(self, x):
        x = x + self.narrow(self.wide(self.norm(x)).tanh())
        return x + self.scale(x) * torch.einsum("te,etd->td", self.gate(x).softmax(-1), self.experts(x))


class Net(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.to(device(), dtype)

    def forward(self, x):
        for module in (self.embed, *self.layers.values(), self.head):
            x = module(x) if module else x
        return x


class Run:
    """A model, and how this rank takes its part in a step."""

    def __init__(self, model, data_mesh=None, pipeline=None, **arguments):
        self.model, self.arguments, self._pipeline = model, arguments, pipeline
        self._share = (data_mesh.get_local_rank(), data_mesh.size()) if data_mesh else (0, 1)

    def optimizer(self, rule, **arguments):
        rules = [{"pattern": r"wide\.weight", "split": (6, 12)}, {"pattern": "scale", "use_muon": True}]
        options = {"rules": rules} if rule == "muon" else {}
        if rule == "all":
            rule, options = "muon", {"algorithm": "normuon", "ema_decay": 0.5}
            options["rules"] = [
                {"pattern": r"wide\.weight", "per_head": 3},
                {"pattern": "embed|head", "algorithm": "sinkhorn"},
                {"pattern": "gate|experts.up", "hyperball": True},
            ]
        options |= {
            "mup": MuP(),
            "max_grad_norm": MAX_NORM,
            "weight_decay": 0.1,
            **self.arguments,
            **arguments,
        }
        return build_optimizer(self.model, 0.05, optimizer_type=rule, **options)

    def backward(self, step):
        tokens = torch.randint(VOCABULARY, (2, BATCH), generator=torch.Generator().manual_seed(step))
        inputs, targets = tokens.to(device()).chunk(self._share[1], 1)[self._share[0]]
        if self._pipeline is None:
            nn.functional.cross_entropy(self.model(inputs), targets).backward()
            return
        stage, group = self._pipeline.get_local_rank(), self._pipeline.get_group()
        message = torch.empty(len(inputs), WIDTH, dtype=next(self.model.parameters()).dtype, device=device())
        if stage == 0:
            hidden = self.model(inputs)
            dist.send(hidden.detach(), group=group, group_dst=1)
            dist.recv(message, group=group, group_src=1)
            hidden.backward(message)
        else:
            dist.recv(message, group=group, group_src=0)
            nn.functional.cross_entropy(self.model(message.requires_grad_()), targets).backward()
            dist.send(message.grad, group=group, group_dst=0)

    def train(self, optimizer, steps):
        norms = []
        for step in steps:
            self.backward(step)
            optimizer.step()
            optimizer.zero_grad()
            norms.append(None if optimizer.grad_norm is None else optimizer.grad_norm.to(device()))
        return norms

    def weights(self):
        model = self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        return {name: full(param).clone() for name, param in model.named_parameters()}


def _fsdp(model, on, **options):
    for block in model.layers.values():
        fully_shard(block, mesh=on, **options)
    return fully_shard(model, mesh=on, **options)


def _tensor_parallel(model, on, sequence=False):
    plan = {"wide": ColwiseParallel(), "narrow": RowwiseParallel()}
    for block in model.layers.values():
        # Each rank would take its even share of 18 for granted, so the layers pass DTensors.
        plan["wide"] = ColwiseParallel(use_local_output=False, input_layouts=Shard(0) if sequence else None)
        if sequence:
            block.norm.register_forward_pre_hook(
                lambda _, x: (
                    DTensor.from_local(x[0], on, [Replicate()]).redistribute(placements=[Shard(0)]),
                )
            )
        parallelize_module(block, on, plan | ({"norm": SequenceParallel(sequence_dim=0)} if sequence else {}))
    return model


def _expert_parallel(model, grid, fsdp_dim=None, stripped=False):
    everyone = mesh(dp=-1)
    for block in model.layers.values():
        experts, block.experts.ep_mesh = block.experts, grid["ep"]
        for name, param in list(experts.named_parameters()):
            sharded = distribute_tensor(param.detach(), grid["ep"], [Shard(0)], src_data_rank=None)
            setattr(experts, name, nn.Parameter(sharded.to_local().clone() if stripped else sharded))
        if fsdp_dim is not None:
            fully_shard(experts, mesh=grid["efsdp"], shard_placement_fn=lambda _: Shard(fsdp_dim))
        # An expert's gradient is already a sum over the ranks along ep.
        for param in experts.parameters() if fsdp_dim is None else ():
            param.register_hook(lambda grad: grad / everyone.size())
        if fsdp_dim is not None:
            experts.set_gradient_divide_factor(everyone.size())
            # Gloo has no scaled sum. A mesh of one rank sums nothing, and torch would divide twice there.
            experts.set_force_sum_reduction_for_comms(grid["efsdp"].size() > 1)
    ignored = {p for block in model.layers.values() for p in block.experts.parameters() if fsdp_dim is None}
    return Run(_fsdp(model, everyone, ignored_params=ignored), everyone)


def _ep_alone(model):
    grid = mesh(dp=-1, ep=EXPERTS)
    run = _expert_parallel(model, grid)
    for param in (p for block in model.layers.values() for p in block.experts.parameters()):
        param.register_post_accumulate_grad_hook(
            lambda p: dist.all_reduce(p.grad.to_local(), group=grid["dp"].get_group())
        )
    return run


def _pipeline(model, data):
    # torch takes equal slices of different meshes for one another, so these have names of their own.
    grid = mesh(pp=2, stage_dp=-1, stage_tp=2)
    stage = grid["pp"].get_local_rank()
    del model.layers[str(1 - stage)]
    setattr(model, "embed" if stage else "head", None)
    _tensor_parallel(model, grid["stage_tp"])
    if data:
        return Run(_fsdp(model, grid["stage_dp"]), grid["stage_dp"], grid["pp"])
    return Run(model, None, grid["pp"], pipeline_group=grid["pp"], process_group=grid["stage_dp", "stage_tp"])


LAYOUTS = {
    "single": Run,
    "ddp": lambda model: Run(DistributedDataParallel(model), mesh(dp=-1)),
    "zero1": lambda model: Run(DistributedDataParallel(model), mesh(dp=-1), use_distributed_optimizer=True),
    "fsdp": lambda model: Run(_fsdp(model, mesh(dp=-1)), mesh(dp=-1)),
    "offload": lambda model: Run(
        _fsdp(model, mesh(dp=-1), offload_policy=CPUOffloadPolicy(False)), mesh(dp=-1)
    ),
    "hsdp": lambda model: Run(_fsdp(model, mesh(copy=2, dp=-1)), mesh(dp=-1)),
    "tp": lambda model: Run(_tensor_parallel(model, mesh(tp=-1))),
    "sequence": lambda model: Run(_tensor_parallel(model, mesh(tp=-1), sequence=True)),
    "fsdp+tp": lambda model: Run(
        _fsdp(_tensor_parallel(model, mesh(dp=-1, tp=2)["tp"]), mesh(dp=-1, tp=2)["dp"]),
        mesh(dp=-1, tp=2)["dp"],
    ),
    "ep": _ep_alone,
    "ep+fsdp0": lambda model: _expert_parallel(model, mesh(efsdp=-1, ep=2), fsdp_dim=0),
    "ep+fsdp1": lambda model: _expert_parallel(model, mesh(efsdp=-1, ep=2), fsdp_dim=1),
    "ep stripped": lambda model: _expert_parallel(model, mesh(efsdp=-1, ep=2), fsdp_dim=1, stripped=True),
    "pp+tp": lambda model: _pipeline(model, data=False),
    "pp+fsdp+tp": lambda model: _pipeline(model, data=True),
}


def start(layout, dtype=torch.float64):
    return LAYOUTS[layout](Net(dtype))
