"""A step's work is on the current stream, or in the graph that is being captured."""

import pytest
import torch

from tests.cuda import fake
from tests.cuda.fake.records import Operation, Wait
from tests.cuda.models import STEADY_STEPS, layers, with_gradients

pytestmark = pytest.mark.fake_cuda


def test_all_of_a_step_is_on_the_current_stream(kind):
    optimizer, side = kind(with_gradients(layers()), max_grad_norm=1.0), torch.cuda.Stream()
    optimizer.step()  # plans on another stream
    with torch.cuda.stream(side), fake.recording() as log:
        for _ in range(STEADY_STEPS):
            optimizer.step()
    assert {operation.stream for operation in log.of(Operation)} == {side.cuda_stream}


@pytest.mark.parametrize("earlier_steps", [1, 4, 5])  # the capture falls on and after a periodic read
def test_a_capture_has_every_kernel_of_a_step_and_no_forbidden_call(kind, earlier_steps):
    options = {"lr": torch.tensor(1e-3, device="cuda"), "max_grad_norm": 1.0, "skip_nonfinite": True}
    optimizer, graph = kind(with_gradients(layers()), capturable=True, **options), torch.cuda.CUDAGraph()
    for _ in range(earlier_steps):
        with fake.recording() as ordinary:
            optimizer.step()
    with torch.cuda.graph(graph), fake.recording() as captured:
        stream = torch.cuda.current_stream()
        optimizer.step()
    graph.replay()
    optimizer.step()
    names = [launch.name for launch in captured.triton_launches()]
    assert names
    assert names == [launch.name for launch in ordinary.triton_launches()]
    assert {operation.stream for operation in captured.of(Operation)} == {stream.cuda_stream}
    assert not captured.of(Wait)
