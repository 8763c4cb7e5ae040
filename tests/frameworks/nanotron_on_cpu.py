"""nanotron's trainer and Llama on CPU ranks. Llama needs flash attention to run, so its loss is made up."""

import contextlib
import functools
import gc
import os
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

import fused_optim.integrations.nanotron as integration
from tests.frameworks.on_cpu import send_cuda_to_the_cpu, stand_in_for

LR, BETAS, EPS, DECAY, CLIP = 0.02, (0.8, 0.9), 1e-6, 0.1, 1.0


def whole(name, param, seed):
    """An unsharded weight or gradient. Any float dtype holds it, and sums of a few, exactly."""
    shape = param.get_sharded_info().unsharded_shape if param.is_sharded else param.shape
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {seed}".encode()))
    return torch.randint(-31, 32, tuple(shape), generator=generator) / 64


def shard(values, param):
    if not param.is_sharded:
        return values
    part = values.new_empty(param.shape)
    for pair in param.get_sharded_info().local_global_slices_pairs:
        part[pair.local_slices] = values[pair.global_slices]
    return part


def _without_cuda():
    def on_cpu(function):
        def is_cuda(value):
            return isinstance(value, str | torch.device) and str(value).startswith("cuda")

        return lambda *args, **kwargs: function(
            *("cpu" if is_cuda(value) else value for value in args),
            **{key: "cpu" if is_cuda(value) else value for key, value in kwargs.items()},
        )

    send_cuda_to_the_cpu()
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    dist.broadcast_object_list = on_cpu(dist.broadcast_object_list)


@functools.cache
def set_up():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, CUDA_DEVICE_MAX_CONNECTIONS="1")
    stand_in_for("flash_attn", "grouped_gemm", "datasets", "datatrove", "lighteval", "numba", "wandb")
    stand_in_for("boto3", "s3fs", "matplotlib")
    from nanotron import config, distributed, trainer
    from nanotron.models.llama import LlamaForTraining

    _without_cuda()  # after the imports, which compile TorchScript
    # Unlike NCCL, gloo averages in sight of autograd.
    distributed.all_reduce = lambda tensor, **options: dist.all_reduce(tensor.detach(), **options)
    trainer.ParallelContext.set_device = lambda self: None
    trainer.ParallelContext = functools.cache(trainer.ParallelContext)  # its groups take seconds to make
    for name in ("log_libraries_versions", "log_memory", "nanotron_timer", "MetricsLogger"):
        setattr(trainer, name, mock.MagicMock())

    class Llama(LlamaForTraining):
        @torch.no_grad()
        def init_model_randomly(self, config):
            for name, param in self.get_named_params_with_correct_tied():
                param.copy_(shard(whole(name, param, "weight"), param))

        def forward(self, step):
            """Each copy of a tied weight has its share of the gradient, since nanotron adds them up."""
            loss = 0
            for name, param in self.get_named_params_with_correct_tied():
                is_summed = param.is_tied and param.get_tied_info().reduce_op is not None
                copies = len(param.get_tied_info().global_ranks) if is_summed else 1
                loss += (param.float() * shard(whole(name, param, step), param)).sum() / copies
            return {"loss": loss}

    class Trainer(trainer.DistributedTrainer):
        pre_training = post_training = train_step_logs = lambda self, **_: None

        def _update_dataloader_based_on_training_stages(self, _):
            self.current_dataloader = iter([{"step": self.iteration_step}])

        def _init_model(self, *args, **kwargs):
            model, optimizer = super()._init_model(*args, **kwargs), self.config.optimizer
            # nanotron means to go without DDP here, but wraps the model, and then its own hook raises.
            return model.module if optimizer.zero_stage and optimizer.accumulate_grad_in_fp32 else model

    gc.freeze()  # its training loop starts with a full collection
    return SimpleNamespace(config=config, trainer=trainer, Llama=Llama, Trainer=Trainer)


def _config(folder, *, tp=2, pp=1, zero=0, accumulate=False, mup=False, tied=False, resume=False, sgd=False):
    c = set_up().config
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 8, "num_key_value_heads": 4}
    llama = c.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=40, tie_word_embeddings=tied)
    return c.Config(
        # Its checks are slow, and take the slices of its own ZeRO-1 for replicas.
        general=c.GeneralArgs("test", ignore_sanity_checks=bool(zero) or not resume),
        parallelism=c.ParallelismArgs(dp=dist.get_world_size() // tp // pp, pp=pp, tp=tp, pp_engine="afab"),
        model=c.ModelArgs(
            llama,
            c.SpectralMupInit(use_mup=True) if mup else c.RandomInit(std=1.0),
            torch.bfloat16 if accumulate else torch.float32,
        ),
        checkpoints=c.CheckpointsArgs(
            Path(folder), 100, save_final_state=False, resume_checkpoint_path=Path(folder) if resume else None
        ),
        logging=c.LoggingArgs("error", "error"),
        tokens=c.TokensArgs(2048, train_steps=100, micro_batch_size=1, batch_accumulation_per_replica=1),
        optimizer=c.OptimizerArgs(
            c.SGDOptimizerArgs() if sgd else c.AdamWOptimizerArgs(EPS, *BETAS, torch_adam_is_fused=True),
            zero_stage=zero,
            weight_decay=DECAY,
            clip_grad=CLIP,
            accumulate_grad_in_fp32=accumulate,
            # Level after the warm-up, since nanotron's own resume skips a step of the schedule.
            learning_rate_scheduler=c.LRSchedulerArgs(LR, 2, "linear", lr_decay_starting_step=50),
        ),
        data_stages=[c.DatasetStageArgs("all", 1, c.DataArgs(None, seed=0))],
    )


class Run:
    """A trainer with our optimizer of these options, or with nanotron's own if they are `None`."""

    def __init__(self, options, folder="unused", **settings):
        self._options, nanotron = options, set_up()
        with self._patched(), mock.patch("os.path.abspath", str):  # it logs the config as if it were a path
            self.trainer = nanotron.Trainer(_config(folder, **settings), model_class=nanotron.Llama)
        self.model, self.optimizer = self.trainer.unwrapped_model, self.trainer.optimizer.get_base_optimizer()
        self.params = dict(self.model.get_named_params_with_correct_tied())

    @contextlib.contextmanager
    def _patched(self):
        with mock.patch.dict(vars(set_up().trainer)):
            if self._options is not None:
                integration.use_in_nanotron(**self._options)
            yield

    def train(self, steps):
        self.trainer.config.tokens.train_steps = self.trainer.metadata.last_train_step + steps
        with self._patched():
            self.trainer.train(None)
        return self

    def save(self):
        metadata = self.trainer.metadata  # a real data loader would have counted these
        metadata.data_stages[0].consumed_tokens_per_dataset_folder["all"] = metadata.consumed_tokens_total
        self.trainer.save_checkpoint()
        dist.barrier()
        return self

    def weights(self):
        """In float32: where there are copies, those. Under ZeRO they are this rank's slices."""
        accumulator = self.trainer.grad_accumulator
        found = accumulator.state_dict() if accumulator else self.params
        return {name: weight.detach().clone() for name, weight in found.items()}
