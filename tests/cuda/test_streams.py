"""A step's work is on the current stream, or in the graph that is being captured."""

import sys

import pytest
import torch

from fused_optim import Muon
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


def test_a_steady_step_encodes_no_tma_descriptor_and_a_profiler_sees_every_launch():
    import triton

    optimizer, called, seen = Muon(with_gradients(layers())), set(), []
    optimizer.step()

    def steps_launches():
        with fake.recording() as log:
            sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
            optimizer.step()
            sys.setprofile(None)
        return [launch.name for launch in log.triton_launches()]

    quick = steps_launches()
    assert "_tma_product" in quick
    assert "make_tensordesc_arg" not in called
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(hook := lambda metadata: seen.append(metadata.get()["name"]))
    try:
        assert steps_launches() == quick == seen
    finally:
        hooks.remove(hook)
    assert "make_tensordesc_arg" in called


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
