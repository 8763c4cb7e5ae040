"""Steps that span two NCCL ranks, in CUDA graphs."""

import pytest
import torch
import torch.distributed as dist

from fused_optim import AdamW
from tests.cuda import fake
from tests.cuda.fake.records import Launch, Message, Wait
from tests.cuda.models import loss_of
from tests.cuda.test_messages import LAYOUTS

pytestmark = pytest.mark.fake_cuda(ranks=2)


def warmed_up(kind, layout):
    model, options = LAYOUTS[layout]()
    lr = torch.tensor(1e-3, device="cuda")
    optimizer = kind(model.parameters(), lr=lr, max_grad_norm=1.0, capturable=True, **options)
    loss_of(model).backward()
    optimizer.step()
    return model, optimizer


def capture(optimizer):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


def work_of(log):
    triton = [launch.name for launch in log.of(Launch) if launch.library == "triton"]
    return triton, [(message.name, message.size, message.peer) for message in log.of(Message)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_capture_has_every_kernel_and_message_of_a_step(kind, layout):
    _, optimizer = warmed_up(kind, layout)
    with fake.recording() as ordinary:
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), fake.recording() as captured:
        optimizer.step()
    graph.replay()
    with fake.recording() as later:
        optimizer.step()
    assert all(work_of(captured))
    assert work_of(captured) == work_of(ordinary) == work_of(later)
    assert not captured.of(Wait)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zero_grad_keeps_the_gradients_that_a_graph_reads(layout):
    model, optimizer = warmed_up(AdamW, layout)
    graph, grads = capture(optimizer), [param.grad for param in model.parameters()]
    optimizer.zero_grad()
    loss_of(model).backward()
    assert all(param.grad is grad for param, grad in zip(model.parameters(), grads))
    graph.replay()


def test_a_gradient_that_one_rank_lacks_is_refused_on_all():
    model, optimizer = warmed_up(AdamW, "fsdp")
    grad = model[1].weight.grad
    model[1].weight.grad = grad if dist.get_rank() else None
    with pytest.raises(RuntimeError, match="no gradient on this rank"):
        capture(optimizer)
    model[1].weight.grad = grad
    optimizer.step()
    capture(optimizer).replay()


def test_a_capture_on_one_rank_alone_is_refused_on_all():
    _, optimizer = warmed_up(AdamW, "fsdp")
    with pytest.raises(RuntimeError, match="being captured"):
        optimizer.step() if dist.get_rank() else capture(optimizer)


def test_a_change_that_the_graph_would_miss_raises_on_all_ranks():
    model, optimizer = warmed_up(AdamW, "zero1")
    graph, entry = capture(optimizer), optimizer.state[model.module[0].weight]
    kept = entry["step"]
    entry["step"] = kept if dist.get_rank() else kept.clone()
    with pytest.raises(RuntimeError, match="A CUDA graph has captured"):
        optimizer.step()
    entry["step"] = kept
    optimizer.step()
    graph.replay()


@pytest.mark.fake_cuda(ranks=2)
def test_a_group_without_nccl_is_refused():
    model, _ = LAYOUTS["ddp"]()
    optimizer = AdamW(model.parameters(), capturable=True, process_group=dist.new_group(backend="gloo"))
    loss_of(model).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="a capture needs NCCL"):
        capture(optimizer)


@pytest.mark.fake_cuda
def test_zero_grad_drops_the_gradients_that_a_graph_makes():
    model = torch.nn.Linear(8, 8, device="cuda")
    optimizer, batch = AdamW(model.parameters(), capturable=True), torch.ones(2, 8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        model(batch).sum().backward()
        optimizer.step()
    for _ in range(2):
        optimizer.zero_grad()
        assert model.weight.grad is None
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(batch).sum().backward()
            optimizer.step()
