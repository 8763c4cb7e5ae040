"""Under Trainer and Accelerate, neither set-up nor a resume takes more GPU memory than a training step."""

import contextlib
import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook

from fused_optim import AdamW, Muon, build_optimizer, use_in_trainer
from tests.cuda import fake
from tests.cuda.fake.records import Launch
from tests.cuda.models import WIDTH, layers, loss_of, start_cublas

LAYERS = 16
MODES = {
    "float32": (torch.float32, {}),
    "int8": (torch.bfloat16, {"state_dtype": "int8"}),
    "remainder+int8": (torch.bfloat16, {"master_weights": "remainder", "state_dtype": "int8"}),
    "muon": (torch.float32, {"optimizer_type": "muon", "max_workspace_bytes": 0}),
}
every_mode = pytest.mark.parametrize(("dtype", "options"), MODES.values(), ids=MODES)


class Regression(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.layers = layers(LAYERS, "cpu", dtype)
        self._no_split_modules = ["Linear"]

    def forward(self, inputs):
        return {"loss": self.layers(inputs.to(self.layers[0].weight.dtype)).sum()}


@contextlib.contextmanager
def valid_counts():
    """No kernel writes the step counts or the clock here, and a checkpoint must hold numbers there."""

    def write_ones(optimizer, *_):
        if hasattr(optimizer, "_runtime") and optimizer._runtime.run.store.rng_counter is not None:
            for count in (
                optimizer._runtime.run.store.rng_counter,
                *(entry["step"] for entry in optimizer.state.values()),
            ):
                count.copy_(torch.ones((), dtype=count.dtype))

    with register_optimizer_step_post_hook(write_ones):
        yield


def start_over():
    """As a new process would be, with the peak counted from here."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    start_cublas()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()


def trainers_peaks(folder, dtype, options, steps, fsdp_config=None, **keywords):
    """Returns the peak before the first step, and that of the last step."""
    import transformers

    class Peaks(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            peaks.setdefault("before", torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()

        def on_step_end(self, *_, **__):
            peaks["step"] = torch.cuda.max_memory_allocated()

    start_over()
    peaks, fsdp = {}, {"fsdp": True, "fsdp_config": dict(fsdp_config)} if fsdp_config else {}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(str(folder), max_steps=steps, save_steps=2, **quiet, **fsdp)
    dataset = [{"inputs": torch.zeros(WIDTH)}] * 64
    trainer = transformers.Trainer(Regression(dtype), arguments, train_dataset=dataset, callbacks=[Peaks])
    trainer.remove_callback(transformers.PrinterCallback)
    use_in_trainer(trainer, **options)
    trainer.train(**keywords)
    return peaks["before"], peaks["step"]


@valid_counts()
def check_trainer(folder, dtype, options, fsdp_config=None):
    for steps, keywords in ((2, {}), (4, {"resume_from_checkpoint": True})):
        before, step = trainers_peaks(folder, dtype, options, steps, fsdp_config, **keywords)
        assert before <= step, (keywords, before / step)
        if torch.distributed.is_initialized():
            torch.distributed.monitored_barrier(hosts())  # the fake's own barrier does not wait


@functools.cache
def hosts():
    return torch.distributed.new_group(backend="gloo")


@pytest.mark.fake_cuda
@every_mode
def test_trainer_on_one_gpu(tmp_path, dtype, options):
    check_trainer(tmp_path, dtype, options)


@pytest.mark.fake_cuda(ranks=2)
@every_mode
def test_trainer_under_ddp(tmp_path, dtype, options):
    check_trainer(tmp_path, dtype, options)


@pytest.mark.fake_cuda(ranks=2, backend="cpu:gloo,cuda:nccl")  # its checkpoints need real messages
@pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_trainer_under_fsdp2(tmp_path, state_dict_type):
    config = {"version": 2, "fsdp_version": 2, "state_dict_type": state_dict_type}
    check_trainer(tmp_path, *MODES["remainder+int8"], config)


@valid_counts()
def check_accelerate(folder, dtype, options):
    """This is the recipe of docs/accelerate.md."""
    from accelerate import Accelerator

    def peaks(resumes):
        start_over()
        accelerator, model = Accelerator(), layers(LAYERS, "cpu", dtype)
        model, optimizer = accelerator.prepare(model, build_optimizer(model, max_grad_norm=1.0, **options))
        if resumes:
            accelerator.load_state(folder, map_location="cpu")
        before = torch.cuda.max_memory_allocated()
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            accelerator.backward(loss_of(model, dtype=dtype))
            optimizer.step()
            optimizer.zero_grad()
        step = torch.cuda.max_memory_allocated()
        accelerator.save_state(folder / "again" if resumes else folder)
        return before, step

    for resumes in (False, True):
        before, step = peaks(resumes)
        assert before <= step, (resumes, before / step)
        if torch.distributed.is_initialized():
            torch.distributed.monitored_barrier(hosts())


@pytest.mark.fake_cuda
@every_mode
def test_accelerate_on_one_gpu(tmp_path, dtype, options):
    check_accelerate(tmp_path, dtype, options)


@pytest.mark.fake_cuda(ranks=2)
@every_mode
def test_accelerate_under_ddp(tmp_path, dtype, options):
    check_accelerate(tmp_path, dtype, options)


@pytest.mark.fake_cuda(devices=4)
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_preparing_gathers_no_state_on_the_first_of_several_gpus(kind):
    from accelerate import Accelerator

    params = [param for device in range(4) for param in layers(4, f"cuda:{device}").parameters()]
    assert fake.peak_of(lambda: Accelerator().prepare(kind(params)), "cuda:0") == 0


@pytest.mark.fake_cuda
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_fine_tuning_example_runs_on_tritons_kernels(tmp_path, optimizer):
    from tests.support.fine_tuning import example, tiny_model_and_text

    start_over()
    with fake.recording() as log, valid_counts(), sdpa_kernel(SDPBackend.MATH):  # cuDNN is not faked
        example().main([*tiny_model_and_text(tmp_path), "--steps=2", f"--optimizer={optimizer}"])
    kernels = {launch.name for launch in log.of(Launch)}
    assert {"_prepare", "_run_chunk"} <= kernels, kernels
