"""A small mixture-of-experts transformer over bytes, whose experts can lie on different ranks."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


class Experts(nn.Module):
    def __init__(self, count: int, width: int):
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, 2 * width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, 2 * width) / (2 * width) ** 0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        """Takes (experts, this rank's tokens for each, width)."""
        assert isinstance(self.up, DTensor)
        assert isinstance(self.down, DTensor)
        mesh = self.up.device_mesh
        # Two all-to-alls: tokens go to their experts' rank, and come back.
        arrived = DTensor.from_local(tokens, mesh, [Shard(1)]).redistribute(placements=[Shard(0)]).to_local()
        results = functional.gelu(arrived @ self.up.to_local().mT) @ self.down.to_local().mT
        returned = DTensor.from_local(results, mesh, [Shard(0)]).redistribute(placements=[Shard(1)])
        return returned.to_local().clone()  # FSDP2 warns of an output that is a view


class MixtureOfExperts(nn.Module):
    """Each token picks one expert. An expert takes twice its even share at most, and the rest pass by."""

    def __init__(self, count: int, width: int):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = Experts(count, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).softmax(-1)
        scores = (scores * (scores == scores.amax(-1, keepdim=True))).T
        weights, chosen = scores.topk(min(2 * len(tokens) // len(scores), len(tokens)))
        picks = functional.one_hot(chosen, len(tokens)).to(tokens.dtype)
        results = self.experts(picks @ tokens) * weights[..., None]
        return (picks.mT @ results).sum(0).view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, experts: int):
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.moe = MixtureOfExperts(experts, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(self.attention_norm(x)), "b t (part h d) -> part b h t d", part=3, d=16)
        # A GPU's fused kernels add gradients in no fixed order, so a resumed run would drift.
        with sdpa_kernel(SDPBackend.MATH):
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(rearrange(attended, "b h t d -> b t (h d)"))
        result: Tensor = x + self.moe(self.moe_norm(x))
        return result


class Transformer(nn.Module):
    def __init__(self, context: int, width: int = 64, layers: int = 2, experts: int = 8):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, experts) for _ in range(layers)))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, 256, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.tokens(windows[:, :-1]) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def shard(model: Transformer, dense_mesh: DeviceMesh, expert_mesh: DeviceMesh) -> None:
    """Experts are divided along `ep`, and each one's rows along `efsdp`. FSDP2 shards the rest."""
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        for name, param in list(experts.named_parameters()):
            setattr(
                experts, name, nn.Parameter(distribute_tensor(param.detach(), expert_mesh["ep"], [Shard(0)]))
            )
        sharded = fully_shard(experts, mesh=expert_mesh["efsdp"], shard_placement_fn=lambda _: Shard(1))
        # An expert's gradient already sums over the ranks along `ep`, so the mean is over all ranks.
        sharded.set_gradient_divide_factor(dense_mesh.size())
        # Gloo has no scaled sum. A mesh of one rank sums nothing, and torch would divide twice there.
        sharded.set_force_sum_reduction_for_comms(expert_mesh["efsdp"].size() > 1)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=dense_mesh)
