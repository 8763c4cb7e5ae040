"""Random weights, views and placements on given gradients, against the same optimizer on whole tensors."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from fused_optim import AdamW, Muon
from fused_optim.distributed.rank_group import RankGroup
from fused_optim.tuning.tuner import Tuner
from tests.support.formulas import draw_options
from tests.support.host_memory import streaming_in_small_buckets
from tests.support.interpreter import patch_the_language_once_a_launch
from tests.support.layouts import full, mesh
from tests.support.ranks import counting_collectives, device
from tests.support.transforms import lopsided

pytestmark = pytest.mark.ranks

VIEWS = [
    ((18, 7), {}),
    ((1, 32), {}),
    ((5, 3), {"transposed": True}),
    ((24, 6), {"split": (12, 6, 6)}),
    ((24, 6), {"split": (4, 1, 1), "interleaved": True}),
    ((6, 18), {"split": 3, "transposed": True}),
    ((3, 10, 6), {"split": 2}),
    ((5, 6, 14), {"split": 2, "interleaved": True, "transposed": True}),
    ((2, 3, 4, 5), {"batch_dims": 2}),
    ((6, 3, 2, 2), {}),
    ((3, 6, 2), {"batch_dims": 0, "transposed": True}),
    ((0, 4), {}),
    ((9,), {"use_muon": False}),
    ((), {"use_muon": False}),
    ((7, 5), {"use_muon": False, "amsgrad": True}),
]


def spread(tensor, on, placements):
    tensor = tensor.to(device(), copy=True)
    if on is None:
        return tensor
    return distribute_tensor(tensor, on, placements, src_data_rank=None)


def draw(rng, dtype, view=None):
    shape, options = view or rng.choice(VIEWS)
    grid = mesh(a=2, b=-1)
    meshes = [None, mesh(dp=-1), grid, grid["a"], grid["b"], mesh(x=2, y=-1, z=2)]
    on = rng.choice(meshes)
    choices = [Replicate(), *map(Shard, range(len(shape)))]
    placements = on and [rng.choice(choices) for _ in range(on.ndim)]
    return torch.randn(shape, dtype=dtype), options, on, placements


def compare(cases, rng, tolerance, steps=3, **options):
    """Each case is a whole tensor, its group's options, a mesh and placements."""
    common = {"lr": 0.1, "max_grad_norm": 1.0, "adjust_lr_fn": "spectral_unclamped"}
    common |= {key: options.pop(key) for key in ("backend", "ns_dtype", "orthogonalize_fn") if key in options}
    wholes = [nn.Parameter(spread(tensor, None, None)) for tensor, *_ in cases]
    parts = [nn.Parameter(spread(tensor, *layout)) for tensor, _, *layout in cases]
    single, sharded = (
        Muon([{"params": [p], **case[1]} for p, case in zip(params, cases)], **common, **extra)
        for params, extra in ((wholes, {}), (parts, {"process_group": dist.group.WORLD, **options}))
    )
    for _ in range(steps):
        for whole, part, (_, _, *layout) in zip(wholes, parts, cases):
            whole.grad = torch.randn_like(whole) if rng.random() < 0.8 else None
            part.grad = None if whole.grad is None else spread(whole.grad, *layout)
        single.step()
        sharded.step()
        torch.testing.assert_close(sharded.grad_norm, single.grad_norm)
    for whole, part, case in zip(wholes, parts, cases):
        expected = spread(whole.detach(), *case[2:])
        found, expected = (t.to_local() if case[2] else t for t in (part.detach(), expected))
        torch.testing.assert_close(
            found, expected, rtol=0, atol=tolerance, msg=lambda m, c=case: f"{m}\n{c[1:]}"
        )
        assert sharded.state[part]["step"] == single.state[whole]["step"]
        for key in single.state[whole].keys() & {"ema", "radius", "row_exp_avg_sq", "column_exp_avg_sq"}:
            found, expected = sharded.state[part][key], single.state[whole][key]
            if isinstance(found, DTensor):  # every rank's own copy counts, since a checkpoint takes any
                found, expected = (
                    t.to_local() for t in (found, spread(expected, found.device_mesh, found.placements))
                )
            torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=f"{key} of {case[1:]}")


@pytest.mark.parametrize("seed", range(6))
def test_sums_over_rows_and_columns_under_any_mix_of_layouts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    cases = [draw(rng, torch.float64, draw_options(rng)) for _ in range(12)]
    options = {"max_workspace_bytes": seed % 2 * 2**30, "use_distributed_optimizer": seed % 3 == 0}
    compare(cases, rng, 1e-10, backend="eager" if seed == 1 else None, **options)


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_layouts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    cases = [draw(rng, torch.float64) for _ in range(12)]
    options = {
        "backend": rng.choice([None, None, "eager"]),
        "max_workspace_bytes": rng.choice([0, 2**30]),  # many rounds, or one
        "use_distributed_optimizer": rng.choice([False, True]),
    }
    compare(cases, rng, 1e-11, **options)


@pytest.mark.parametrize("seed", range(6))
def test_a_users_orthogonalize_fn_gets_whole_matrices_under_any_placement(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    cases = [draw(rng, torch.float64) for _ in range(12)]
    options = {"max_workspace_bytes": seed % 2 * 2**30, "use_distributed_optimizer": seed % 3 == 0}
    compare(cases, rng, 1e-11, orthogonalize_fn=lopsided, **options)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("transposes", r"weight: orthogonalize_fn was given .* \(1, 8, 4\)"),
        ("differs", "Ranks disagree.*sign.*lopsided"),
    ],
)
def test_a_wrong_orthogonalize_fn_raises_on_every_rank_though_one_owns_the_matrix(fault, message):
    function = {"transposes": lambda x: x.mT, "differs": lopsided if dist.get_rank() else torch.sign}[fault]
    param = nn.Parameter(spread(torch.ones(8, 4), mesh(dp=-1), [Shard(0)]))
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match=message):
        Muon([("weight", param)], orthogonalize_fn=function).step()
    assert (full(param) == 1).all()


@pytest.mark.parametrize(
    ("backend", "ns_dtype", "tolerance"),
    # Each piece is rounded as in one process. What is left is the order of BLAS's sums in another batch.
    [("cpu", None, 1e-5), ("cpu", torch.float16, 1e-3), ("triton", None, 1e-3)],
)
def test_narrower_iterations_and_mixed_dtypes(backend, ns_dtype, tolerance):
    if backend == "cpu" and device().type == "cuda":
        backend = "eager"  # the same iterations, on a GPU
    if backend == "triton" and device().type == "cpu":
        patch_the_language_once_a_launch()  # conftest.py does not run in a rank
    cases = [
        (torch.randn(40, 72), {}, mesh(a=2, b=-1), [Shard(0), Shard(1)]),
        (torch.randn(6, 18), {"split": 3, "transposed": True}, mesh(a=2, b=-1), [Replicate(), Shard(1)]),
        (torch.randn(18, 7, dtype=torch.float64), {}, mesh(dp=-1), [Shard(0)]),
    ]
    compare(cases, random.Random(1), tolerance, steps=2, backend=backend, ns_dtype=ns_dtype)


def test_gate_and_up_packed_by_stripes():
    """transformers shards a fused weight so that each rank has a part of both halves."""
    grid = mesh(a=2, b=-1)
    cases = [
        (torch.randn(32, 6).double(), {"split": split}, on, placements)
        for split in (None, 2)
        for on, placements in [
            (mesh(dp=-1), [_StridedShard(0, split_factor=2)]),
            (grid, [Shard(1), _StridedShard(0, split_factor=2)]),
        ]
    ]
    compare(cases, random.Random(0), 1e-11)


def test_zero1_shares_large_and_complex_tensors_in_several_buckets():
    shapes = [(3, 5000), (4099, 3), (1,)]
    cases = [
        (torch.randn(shape, dtype=torch.complex128), {"use_muon": False}, None, None) for shape in shapes
    ]
    compare(cases, random.Random(0), 1e-11, use_distributed_optimizer=True, max_workspace_bytes=0)


@pytest.mark.parametrize("use_muon", [False, True])
@pytest.mark.parametrize(
    ("own", "given"),
    [
        ([Replicate(), Replicate()], [Partial(), Partial()]),
        ([Shard(0), Replicate()], [Shard(0), Partial("avg")]),
        ([Shard(0), Shard(1)], [Partial(), Shard(1)]),
        ([Shard(0), Shard(0)], [Replicate(), Replicate()]),
    ],
)
def test_a_gradient_is_brought_to_its_parameters_placements_even_if_a_rank_lacks_it(own, given, use_muon):
    grid, initial = mesh(a=2, b=-1), torch.randn(8, 8, dtype=torch.float64).to(device())
    whole, part = nn.Parameter(initial.clone()), nn.Parameter(spread(initial, grid, own))
    single, sharded = (
        Muon([{"params": [p], "use_muon": use_muon}], 0.1, max_grad_norm=1.0) for p in (whole, part)
    )
    is_partial = any(placement.is_partial() for placement in given)
    for step in range(4):  # none at first, so that the ranks must learn the placements later
        shape = spread(initial, grid, [Replicate() if p.is_partial() else p for p in given]).to_local().shape
        seed = step + (10 * dist.get_rank() if is_partial else 0)
        values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        values = values.to(device())
        is_missing = is_partial and step == 1 and dist.get_rank() == 1
        grad = DTensor.from_local(values * (not is_missing), grid, given)
        whole.grad = full(grad).clone() if step else None
        part.grad = grad if step and not is_missing else None
        single.step()
        sharded.step()
        torch.testing.assert_close(sharded.grad_norm, single.grad_norm.double())
        assert torch.equal(grad.to_local(), values * (not is_missing))
    torch.testing.assert_close(full(part), whole.detach(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("use_muon", [False, True])
def test_a_gradient_missing_on_one_rank_is_zero_there(use_muon):
    on, initial = mesh(dp=-1), torch.randn(16, 6, dtype=torch.float64).to(device())
    whole, part = nn.Parameter(initial.clone()), nn.Parameter(spread(initial, on, [Shard(0)]))
    single, sharded = (Muon([{"params": [p], "use_muon": use_muon}], 0.1) for p in (whole, part))
    for lacking in range(3):
        whole.grad = torch.randn_like(whole)
        whole.grad.chunk(on.size())[lacking].zero_()
        part.grad = None if dist.get_rank() == lacking else spread(whole.grad, on, [Shard(0)])
        single.step()
        sharded.step()
    torch.testing.assert_close(full(part), whole.detach(), rtol=0, atol=1e-11)


def collectives(placement, count, shape=(8, 8, 8), **options):
    params = [
        nn.Parameter(spread(torch.randn(shape), placement and mesh(dp=-1), [placement])) for _ in range(count)
    ]
    for param in params:
        param.grad = param.detach().clone()
    optimizer = Muon(params, max_grad_norm=1.0, process_group=dist.group.WORLD, **options)
    optimizer.step()
    with counting_collectives() as counts:
        optimizer.step()
    return dict(counts)


def test_adamw_exchanges_nothing_unless_it_shards_its_state():
    params = [nn.Parameter(torch.ones(64, 64, device=device())) for _ in range(20)]
    for shards_state, more in ((False, {}), (True, {"all_gather": 1})):
        optimizer = AdamW(params, process_group=dist.group.WORLD, use_distributed_optimizer=shards_state)
        optimizer.step()
        with counting_collectives() as counts:
            optimizer.step()
        assert counts == {"all_reduce": 1, **more}


def test_collectives_grow_with_rounds_and_not_with_matrices():
    opening = {"all_reduce": 2}  # the opening flags, and the norm
    assert collectives(Shard(0), 20) == opening
    assert collectives(None, 1) == collectives(None, 20) == opening | {"all_gather": 1}
    assert collectives(Shard(1), 1) == collectives(Shard(1), 20) == {"all_reduce": 3, "all_to_all_single": 2}
    # With no room, a round holds what its largest matrix needs for scratch: four square matrices a rank.
    rounds = 8 * 8 // (4 * dist.get_world_size())
    assert collectives(Shard(1), 8, max_workspace_bytes=0)["all_to_all_single"] == 2 * rounds


def before_each_iteration(note):
    """Calls `note` with the batch's number of matrices."""

    def iteration(self, buffers, steps, bind=Tuner.iteration):
        bound = bind(self, buffers, steps)
        return bound._replace(run=lambda: (note(len(buffers[0])), bound.run()))

    return mock.patch.object(Tuner, "iteration", iteration)


@pytest.mark.parametrize("placement", [None, Shard(1)])
def test_each_matrix_is_orthogonalised_once_and_the_ranks_share_the_work(placement):
    counts = []
    with before_each_iteration(counts.append):
        collectives(placement, 4)
    assert sum(counts) == 2 * 4 * 8 // dist.get_world_size()  # in two steps


def test_the_next_round_travels_while_this_one_is_computed():
    events = []

    def noting(name, function):
        return lambda *args, **kwargs: (events.append(name), function(*args, **kwargs))[1]

    def start_all_to_all(*args):
        events.append("send")
        return noting("wait", swap(*args))

    swap = RankGroup.start_all_to_all
    with (
        mock.patch.object(RankGroup, "start_all_to_all", start_all_to_all),
        before_each_iteration(lambda _: events.append("compute")),
    ):
        collectives(Shard(1), 2 * dist.get_world_size(), max_workspace_bytes=0)
    in_flight = [
        events[:i].count("send") - events[:i].count("wait") for i, e in enumerate(events) if e == "compute"
    ]
    assert (min(in_flight), max(in_flight)) == (1, 2)


@pytest.mark.parametrize("seed", range(6))
def test_state_on_the_host_changes_no_bit_under_any_mix_of_layouts(seed):
    found = []
    for where in (None, "cpu"):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        cases = [draw(rng, torch.bfloat16, rng.choice([None, draw_options(rng)])) for _ in range(12)]
        groups = [
            {"params": [nn.Parameter(spread(tensor, *layout))], **own} for tensor, own, *layout in cases
        ]
        options = {"master_weights": "remainder", "ema_decay": 0.5, "state_dtype": [None, "int8"][seed % 2]}
        options |= {"use_distributed_optimizer": seed % 3 == 0, "max_grad_norm": 1.0, "state_device": where}
        with streaming_in_small_buckets() as brought:
            optimizer = Muon(groups, lr=0.1, process_group=dist.group.WORLD, **options)
            for _ in range(3):
                for group, (tensor, _, *layout) in zip(groups, cases):
                    group["params"][0].grad = spread(torch.randn_like(tensor), *layout)
                optimizer.step()
            state = optimizer.state_dict()["state"].values()
        tensors = [*(group["params"][0] for group in groups), *(v for entry in state for v in entry.values())]
        found.append([(t.to_local() if isinstance(t, DTensor) else t).detach().cpu() for t in tensors])
    assert brought.called
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_many_gathers_beside_the_updates(seed):
    """The matrices are large enough, and the workspace small enough, for many buckets and rounds."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    views = [
        ((70, 50), {}),
        ((50, 50), {}),
        ((4, 40, 30), {}),
        ((96, 40), {"split": 3}),
        ((5000,), {"use_muon": False}),
    ]
    cases = [draw(rng, torch.float64, rng.choice(views)) for _ in range(16)]
    cases = [
        (tensor, own | {"ema_decay": 0.5}, *(layout if seed % 2 else (None, None)))
        for tensor, own, *layout in cases
    ]
    with counting_collectives() as counts:
        compare(cases, rng, 1e-10, max_workspace_bytes=2**17, use_distributed_optimizer=seed % 3 == 0)
    assert counts["all_gather"] > 12
