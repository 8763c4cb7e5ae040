"""torchtitan's own training engine, with a tiny Qwen3 MoE, on CPU ranks."""

import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from tests.frameworks.on_cpu import stand_in_for

_TOKENS, _VOCABULARY, _WIDTH = 32, 64, 32


def _causal_attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **_):
    heads_first = (one.transpose(0, 1) for one in (q_THK, k_THK, v_THV))
    return scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(
        0, 1
    )


def _product_by_expert(self, *, input_RI, weight_EOI, offsets_E):
    rows = input_RI.tensor_split(offsets_E[:-1].tolist())
    return torch.cat([some @ weight.T for some, weight in zip(rows, weight_EOI)])


def _all_to_all(outputs, inputs, group):
    """Gloo has only the single-tensor form."""
    sizes = [[one.numel() for one in some] for some in (outputs, inputs)]
    received = inputs[0].new_empty(sum(sizes[0]))
    dist.all_to_all_single(received, torch.cat([one.flatten() for one in inputs]), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0])):
        output.copy_(part.view_as(output))


def make_importable():
    import torch._dynamo  # noqa: F401
    from torch.distributed import pipelining

    stand_in_for(
        "grain", "datasets", "renderers", "pyarrow", "wandb", "tensorboard", "torch.utils.tensorboard"
    )
    # It is written for torch 2.15.
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, object)


@functools.cache
def set_up():
    from torch.distributed import fsdp

    make_importable()
    os.environ["LOCAL_RANK"] = "0"
    torch.cpu.empty_cache, dist.all_to_all = lambda: None, _all_to_all
    divide = fsdp.FSDPModule.set_gradient_divide_factor
    fsdp.FSDPModule.set_gradient_divide_factor = lambda module, factor: (
        divide(module, factor),
        # Gloo has no pre-multiplied sum. With a factor of 1, dividing twice on one rank does no harm.
        module.set_force_sum_reduction_for_comms(True),
    )
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        from torchtitan import training_engine
    from torchtitan.distributed import fsdp as its_fsdp
    from torchtitan.models.common.attention import VarlenInnerAttention
    from torchtitan.models.common.linear import GroupedLinear

    its_fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **rest: fsdp.MixedPrecisionPolicy(
        **rest
    )
    training_engine.build_device_memory_monitor = mock.MagicMock()
    VarlenInnerAttention.forward, GroupedLinear._grouped_mm = _causal_attention, _product_by_expert


def _model_config(parallelism):
    from torchtitan.models.qwen3 import flavors

    config = flavors.build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=_TOKENS)
    config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = _VOCABULARY
    config.dim = config.tok_embeddings.embedding_dim = config.lm_head.in_features = _WIDTH
    config.norm.normalized_shape, config.local_compile_regions = _WIDTH, []
    config.layers = flavors._build_qwen3_moe_layers(
        n_layers=2,
        dim=_WIDTH,
        n_heads=4,
        n_kv_heads=2,
        head_dim=8,
        moe_hidden_dim=24,
        num_experts=4,
        top_k=2,
        attn_backend="varlen",
        rope=flavors.CosSinRoPE.Config(dim=8, max_context_length=_TOKENS),
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    return config


def make_engine(optim, folder, **degrees):
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torchtitan import training_engine as its
    from torchtitan.components.loss import CrossEntropyLoss

    config = its.TrainingEngine.Config(
        optim=optim,
        training=its.TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=_TOKENS,
            max_context_length=_TOKENS,
            steps=8,
            disable_cuda_graphs=True,
            mixed_precision_param="float32",
        ),
        parallelism=its.ParallelismConfig(**{f"{name}_degree": degree for name, degree in degrees.items()}),
        checkpointer=its.CheckpointManager.Config(interval=1, keep_latest_k=0),
        activation_remat=None,
        debug=its.DebugConfig(seed=0, distinct_seed_mesh_axes=["dp_shard"], enable_structured_logging=False),
        loss=CrossEntropyLoss.Config(global_vocab_size=_VOCABULARY),
    )
    # DTensor's caches would hand a second engine the first one's meshes, which FSDP2 refuses.
    _clear_sharding_prop_cache()
    model_config = _model_config(config.parallelism)
    engine = config.build(model_config=model_config, max_num_documents=None, output_dir=folder)
    engine.initialize(hf_assets_path=None)
    return engine


def forward_backward(engine):
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    mesh = engine.parallelism_context.get_mesh("dp")
    generator = torch.Generator().manual_seed(engine.num_completed_steps)
    text = torch.randint(_VOCABULARY, (mesh.size(), _TOKENS + 1), generator=generator)[mesh.get_local_rank()]
    count = torch.tensor(_TOKENS)
    batch = TokenizedTrainingMicrobatch(
        input=text[:-1],
        labels=text[1:],
        positions=torch.arange(_TOKENS),
        padding_mask=torch.zeros(_TOKENS, dtype=torch.bool),
        loss_token_counts=count,
        routing_token_counts=count[None],
    )
    # Its cast for the GPU's grouped product would turn a last bit's difference into one of 0.4%.
    with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor):
        engine.forward_backward(
            microbatch_groups=[[batch]],
            global_loss_token_counts=count * mesh.size(),
            global_routing_token_counts=count[None] * mesh.size(),
        )
