"""What the Triton kernels load and store, counted in the interpreter."""

import contextlib
from unittest import mock

import pytest
import torch

from fused_optim import AdamW, Muon
from fused_optim_kernels.interface import Method, Pass, Product
from fused_optim_kernels.table import CHUNK, Operand, Region, Segment, Table
from tests.support.fences import Fences, checked_accesses
from tests.support.products import Kernel, run
from tests.support.targets import TARGETS, Target
from tests.support.traffic import counting_passes

INTERPRETER = Target("triton", "cpu")
pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.skipif(INTERPRETER not in TARGETS, reason="needs Triton's interpreter"),
]


@pytest.mark.parametrize(("max_grad_norm", "each"), [(None, 28), (1.0, 32)])
def test_adamw_moves_each_byte_once(max_grad_norm, each):
    with Fences() as fences, checked_accesses(fences) as traffic:
        param = INTERPRETER.param(9300)
        optimizer = AdamW([param], max_grad_norm=max_grad_norm, backend="triton")
        optimizer.step()
    moments = optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]
    assert sum(traffic[tensor.data_ptr()] for tensor in (param, param.grad, *moments)) == each * 9300


def bytes_of_a_second_step(kind, dtype, change=1, **options):
    """Returns the bytes a parameter of each pass, by the interpreter's count and by the tables'."""
    found, expected, shape = [], [], (48, 100)
    with (
        Fences() as fences,
        checked_accesses(fences) as traffic,
        mock.patch("fused_optim_kernels.triton.on_chip.bound"),  # Newton-Schulz's own bytes do not count
    ):

        def count():
            # The tables and the vectors are smaller.
            return sum(traffic[start] for start, end in fences.extents() if end - start > 4096)

        param = INTERPRETER.param(*shape, dtype=dtype)
        optimizer = kind([param], backend="triton", **options)
        optimizer.step()
        param.grad *= change
        totals = [count()]

        def after_each(name, size):
            totals.append(count())
            found.append((name.name, (totals[-1] - totals[-2]) / param.numel()))
            expected.append((name.name, size // param.numel()))  # without a radius's few bytes

        with counting_passes(after_each):
            optimizer.step()
    return found, expected


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "each"),
    [
        (AdamW, torch.bfloat16, {"max_grad_norm": 1, "master_weights": "float32"}, 32),
        (AdamW, torch.float32, {"hyperball": True}, 40),
        (Muon, torch.float32, {"momentum": 0}, 24),
        (Muon, torch.bfloat16, {"momentum": 0, "max_grad_norm": 1, "master_weights": "float32"}, 28),
        (Muon, torch.float32, {"algorithm": "sinkhorn"}, 76),
    ],
)
def test_the_count_from_the_tables_is_the_interpreters(kind, dtype, options, each):
    found, expected = bytes_of_a_second_step(kind, dtype, **options)
    assert found == expected
    assert sum(size for _, size in found) == each


def test_a_matrix_whose_norm_has_jumped_is_packed_again():
    found, _ = bytes_of_a_second_step(Muon, torch.float32, change=8, momentum=0)
    assert found == [("MOMENTUM_AND_NORM", 14), ("PACK", 10), ("APPLY", 10)]


def test_an_access_past_a_buffer_is_stopped():
    with Fences() as fences, checked_accesses(fences):
        batch, short = torch.zeros(1, 16, 16), torch.zeros(255)
        with pytest.raises(Exception, match="outside its buffer"):
            run(Kernel("tile64", "cpu"), Product(batch, batch, short.as_strided((1, 16, 16), (256, 16, 1))))
    fences.assert_intact()


@contextlib.contextmanager
def only_the_last_program():
    """The whole grid of a tensor past 2³¹ elements would take the interpreter hours."""
    from triton.runtime import interpreter

    def launch(self, *args, run=interpreter.GridExecutor.__call__, **kwargs):
        last, self.grid = self.grid[0] - 1, (1,)
        interpreter.interpreter_builder.grid_idx = (last, 0, 0)
        with mock.patch.object(interpreter.interpreter_builder, "set_grid_idx"):
            return run(self, *args, **kwargs)

    with mock.patch.object(interpreter.GridExecutor, "__call__", launch):
        yield


def test_the_vector_loop_reaches_past_2_to_the_31():
    def last_chunk(count, rounding):
        # Untouched pages cost nothing.
        param = torch.nn.Parameter(torch.empty(count, dtype=torch.bfloat16))
        param.grad = torch.empty_like(param)
        optimizer = AdamW([param], lr=0.5, master_weights=rounding, backend="triton")
        with mock.patch.object(torch, "zeros_like", torch.empty_like):
            entry = optimizer.state[param]
        torch.manual_seed(0)
        for tensor in (param.data, param.grad, entry["exp_avg"], entry["exp_avg_sq"]):
            tensor[-1030:].uniform_()
        with only_the_last_program():
            optimizer.step()
        return param.detach()[-1030:]

    count, expected = 2**31 + 8192 + 1030, last_chunk(1030, "nearest")
    assert torch.equal(last_chunk(count, "nearest"), expected)
    # The rounding noise depends on an element's position, so it may choose the other neighbour.
    spacings = last_chunk(count, "stochastic").view(torch.int16).int() - expected.view(torch.int16)
    assert set(spacings.tolist()) == {-1, 0, 1}


@pytest.mark.parametrize("kernel", ["tile64", "tma"])
def test_a_product_reaches_past_2_to_the_31(kernel):
    batch, out = (torch.empty(2**23 + 1, 16, 16, dtype=torch.float16) for _ in range(2))
    batch[-1], out[-1] = torch.randint(-3, 4, (16, 16)), 0
    with only_the_last_program():
        run(Kernel(kernel, "cpu"), Product(batch, batch.mT, out, symmetric=True))
    assert torch.equal(out[-1], batch[-1] @ batch[-1].T)


def test_the_iteration_on_chip_reaches_past_2_to_the_31():
    batch, values = torch.empty(2**23 + 1, 16, 16, dtype=torch.float16), torch.randint(-3, 4, (16, 16))
    batch[-1] = values
    with only_the_last_program():
        INTERPRETER.kernels().iteration([batch], ((2.0, 0.0, 0.0),), Method("on-chip")).run()
    assert torch.equal(batch[-1], 2 * values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_alignment_hint_is_false(kind, dtype):
    """Each operand in turn starts one element late."""
    with Fences() as fences, checked_accesses(fences):
        param = INTERPRETER.param(16, 64, dtype=dtype)
        once = {"ns_steps": 0} if kind is Muon else {"amsgrad": True}
        optimizer = kind([param], max_grad_norm=1, master_weights="float32", backend="triton", **once)
        entry = optimizer.state[param]
        for tensor in (param, param.grad, *(entry[key] for key in entry if key != "step")):
            aligned = tensor.data
            tensor.data = aligned.new_empty(1025)[1:].view(16, 64).copy_(aligned)
            optimizer.step()
            tensor.data = aligned
    assert param.isfinite().all()


def test_the_norm_of_a_matrix_of_many_chunks_has_them_all():
    from fused_optim_kernels.triton import walk

    region, chunks = Region(0, 0, (1,)), [1300, 3]
    rows = [Segment(0, (count * CHUNK - 5,), {Operand.PARAM: region}, 0) for count in chunks]
    table = Table(rows, {Operand.PARAM: torch.float32, Operand.GRAD: torch.float32}, torch.device("cpu"))
    table.chunk_sums.copy_(torch.arange(sum(chunks)))
    # The chunks' own kernel would take the interpreter minutes.
    with mock.patch.object(walk, "_chunk_kernel", return_value=(mock.Mock(), ())):
        walk.update(Pass.MOMENTUM_AND_NORM, table, mock.Mock(stochastic=False, launches=lambda *_: ()))
    assert table.segment_sums.tolist() == [part.sum() for part in table.chunk_sums.split(chunks)]
