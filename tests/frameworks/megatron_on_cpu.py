"""Megatron's own GPT, data-parallel wrapper and pipeline schedule, on CPU ranks."""

import contextlib
import functools
import importlib.metadata
import itertools
import multiprocessing
import queue
import zlib

import pytest
import torch
import torch.distributed as dist

from tests.frameworks.on_cpu import send_cuda_to_the_cpu, stand_in_for

VOCABULARY, LENGTH, BATCH = 32, 8, 4


def is_recent():
    """Returns whether Megatron Core is 0.21 or later, without importing it."""
    found = importlib.metadata.distributions(name="megatron-core")
    return any(tuple(map(int, one.version.split(".")[:2])) >= (0, 21) for one in itertools.islice(found, 1))


needs_0_21 = pytest.mark.skipif(not is_recent(), reason="it needs Megatron Core 0.21")


@functools.cache
def set_up():
    send_cuda_to_the_cpu()
    stand_in_for("emerging_optimizers.legacy_soap")  # which its published releases lack
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda t, *args, **kwargs: (
        type_of(t, *args, **kwargs) if args or kwargs else type_of(t).replace("torch.", "torch.cuda.")
    )
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
    # Its checkpoints fork writers, and would start a server for this queue that outlives the ranks. It reads
    # the queue without waiting, so a `multiprocessing.Queue`, which a thread fills later, may be empty.
    if not is_recent():
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        multiprocessing.current_process().daemon = False
        filesystem_async._results_queue = queue.Queue()
    _reuse_groups()
    torch._dynamo.config.disable = True  # or each of its fused activations would take seconds to compile
    all_to_all = dist.all_to_all_single

    def with_lists(output, input, output_split_sizes=None, input_split_sizes=None, *args, **kwargs):
        sizes = [s if s is None else list(map(int, s)) for s in (output_split_sizes, input_split_sizes)]
        return all_to_all(output, input, *sizes, *args, **kwargs)

    dist.all_to_all_single = with_lists


def _reuse_groups():
    """Each layout makes dozens of groups, whose threads would pile up from test to test."""
    from megatron.core import parallel_state

    new_group = functools.cache(lambda ranks: dist.new_group(list(ranks)))
    parallel_state.create_group = lambda ranks=None, *_, **__: new_group(
        tuple(ranks or range(dist.get_world_size()))
    )
    dist.destroy_process_group = lambda group=None: None


def lay_out(tp=1, pp=1, ep=1, etp=None, instances=1):
    from megatron.core import parallel_state

    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        create_gloo_process_groups=True,
        num_distributed_optimizer_instances=instances,
    )


def whole_name(model, name):
    """With the layer's and the expert's numbers in the whole model."""
    from megatron.core import parallel_state

    parts = name.split(".")
    if "layers" in parts:
        parts[2] = str(model.decoder.layers[int(parts[2])].layer_number - 1)
    if "local_experts" in parts:
        per_rank = model.config.num_moe_experts // model.config.expert_model_parallel_size
        parts[6] = str(int(parts[6]) + per_rank * parallel_state.get_expert_model_parallel_rank())
    is_tied = name == "output_layer.weight" and model.share_embeddings_and_output_weights
    return "embedding.word_embeddings.weight" if is_tied else ".".join(parts)


def _cutters(param):
    from megatron.core import parallel_state as state

    if not getattr(param, "tensor_model_parallel", False):
        return None
    return (
        state.get_tensor_model_parallel_group()
        if getattr(param, "allreduce", True)
        else state.get_expert_tensor_parallel_group()
    )


def gather(model, of=lambda param: param):
    """Every whole tensor, on every rank. Replicas must be equal."""
    own = {}
    for name, param in model.named_parameters():
        value = of(param).detach().clone()
        if group := _cutters(param):
            shards = [torch.empty_like(value) for _ in range(group.size())]
            dist.all_gather(shards, value, group)
            blocks = zip(*(shard.chunk(param.partition_stride, param.partition_dim) for shard in shards))
            value = torch.cat([chunk for block in blocks for chunk in block], param.partition_dim)
        own[whole_name(model, name)] = value
    everyones, found = [None] * dist.get_world_size(), {}
    dist.all_gather_object(everyones, own)
    for name, value in (item for one in everyones for item in one.items()):
        assert torch.equal(found.setdefault(name, value), value), f"replicas of {name} differ"
    return found


def gpt(
    tp=1,
    pp=1,
    ep=1,
    etp=None,
    scatters=False,
    dtype=torch.float32,
    layer_wise=None,
    norm="LayerNorm",
    **wrapping,
):
    """Its whole weights are the same under every layout. `wrapping` has more options of Megatron's DDP."""
    set_up()
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    lay_out(tp, pp, ep, etp, wrapping.get("num_distributed_optimizer_instances", 1))
    experts = 4 if etp else None
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=4,
        num_query_groups=2,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        normalization=norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        num_moe_experts=experts,
        moe_token_dispatcher_type="alltoall",
        params_dtype=dtype,
        pipeline_dtype=dtype,
        batch_p2p_sync=False,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=experts, normalization=norm),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    ).to(dtype)
    for name, param in model.named_parameters():
        group, shape = _cutters(param), list(param.shape)
        if group:
            shape[param.partition_dim] *= group.size()
        seed = torch.Generator().manual_seed(zlib.crc32(whole_name(model, name).encode()))
        value = 0.2 * torch.randn(shape, generator=seed) + (param.ndim == 1)
        if group:
            chunks = value.chunk(param.partition_stride * group.size(), param.partition_dim)
            value = torch.cat(chunks[group.rank() :: group.size()], param.partition_dim)
        param.data.copy_(value)
    model.train(tp == 1 or not experts)  # or it would insist on sequence parallelism, which needs fused norms
    wrapping = DistributedDataParallelConfig(
        use_distributed_optimizer=scatters, grad_reduce_in_fp32=True, **wrapping
    )
    layout = {"full_param_layout": _layer_wise_layout(model, wrapping, layer_wise)} if layer_wise else {}
    return DistributedDataParallel(config, wrapping, model, **layout)


def _layer_wise_layout(model, wrapping, name):
    from megatron.core import parallel_state as state
    from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer

    compute = configure_ddp_for_layer_wise_optimizer(
        [model], wrapping, use_layer_wise_distributed_optimizer=True, layer_wise_param_layout=name
    )
    ranks, expert_ranks = state.get_data_parallel_world_size(), state.get_expert_data_parallel_world_size()
    return compute(list(model.parameters()), wrapping.bucket_size, ranks, wrapping, expert_ranks)


def backward(chunk, step):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    group = parallel_state.get_data_parallel_group()
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    tokens = tokens.chunk(group.size())[group.rank()]

    def forward(_, model):
        positions = torch.arange(LENGTH).expand(len(tokens), -1)
        mask = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
        output = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())
        return output, lambda losses: (losses.float().mean(), {})

    chunk.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter([None]),
        model=[chunk],
        num_microbatches=1,
        seq_length=LENGTH,
        micro_batch_size=len(tokens),
    )
