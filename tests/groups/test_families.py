"""Routing on a real model of each family, on the meta device. Each case names what Muon must not get."""

import re

import pytest
import torch
import transformers as hf

from fused_optim import Muon, MuP, build_optimizer
from tests.support.models import by_name

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
BLOCKS = {"intermediate_size": 48, "num_attention_heads": 2}
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1}


def timm(name):
    import timm

    return timm.create_model(name, num_classes=10)


def diffusers(name, **options):
    import diffusers

    return getattr(diffusers, name)(**options)


def torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=10, **options)


def mamba(width=32):
    return hf.MambaForCausalLM(hf.MambaConfig(**SMALL | {"hidden_size": width}, tie_word_embeddings=False))


CASES = {
    "mamba": (mamba, r"embeddings|conv1d|A_log|lm_head"),
    "jamba": (
        lambda: hf.JambaForCausalLM(
            hf.JambaConfig(
                **SMALL, **BLOCKS, num_key_value_heads=1, attn_layer_offset=1, use_mamba_kernels=False
            )
        ),
        r"embed_tokens|conv1d|A_log|router|lm_head",
    ),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(encoder_layers=1, decoder_layers=1)),
        r"embed_",
    ),
    "parakeet": (
        lambda: hf.ParakeetForCTC(hf.ParakeetCTCConfig(encoder_config={"num_hidden_layers": 1})),
        r"depthwise_conv|subsampling\.layers\.[25]\.|bias_[uv]|ctc_head",
    ),
    "convnext": (lambda: timm("convnext_atto"), r"conv_dw|head\.fc"),
    "deit": (lambda: timm("deit_tiny_distilled_patch16_224"), r"_token|pos_embed|^head(_dist)?\."),
    "dla": (lambda: timm("dla34"), r"^fc\."),
    "inception": (lambda: torchvision("inception_v3", init_weights=False), r"^(AuxLogits\.)?fc\."),
    "unet": (
        lambda: diffusers(
            "UNet2DModel", **UNET, down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2
        ),
        r"^conv_out",
    ),
    "vae": (lambda: diffusers("AutoencoderKL"), r"coder\.conv_out"),
    "pixart": (
        lambda: diffusers("PixArtTransformer2DModel", num_layers=2, caption_channels=24),
        r"scale_shift_table|^proj_out",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_filters_heads_and_tables_get_adamw_and_all_other_matrices_muon(case):
    build, pattern = CASES[case]
    with torch.device("meta"):
        model = build()
    routes = by_name(Muon(model), "use_muon")
    matrices = [name for name, param in model.named_parameters() if param.ndim > 1 and param.requires_grad]
    assert all(
        any(re.search(part, name) for name in matrices) for part in pattern.split("|") if "(" not in part
    )
    assert [name for name in matrices if not routes[name]] == [n for n in matrices if re.search(pattern, n)]


def test_timms_no_decay_marks_count():
    with torch.device("meta"):
        model = timm("deit_tiny_distilled_patch16_224")
    decays = by_name(build_optimizer(model, decay_vectors=False), "weight_decay")
    undecayed = {name for name, param in model.named_parameters() if param.ndim > 1 and not decays[name]}
    assert undecayed == {"pos_embed", "cls_token", "dist_token"}
    assert all(by_name(build_optimizer(model), "weight_decay").values())


@pytest.mark.parametrize("optimizer_type", ["adamw", "muon"])
def test_mup_leaves_mambas_filters_alone(optimizer_type):
    with torch.device("meta"):
        base, model = mamba(32), mamba(512)
    by_widths, by_model = (
        by_name(build_optimizer(model, 1.0, optimizer_type=optimizer_type, mup=mup), "lr")
        for mup in (MuP(width=512, base_width=32), MuP(base_model=base))
    )
    assert by_widths["backbone.layers.0.mixer.conv1d.weight"] == 1
    assert by_widths["backbone.layers.0.mixer.A_log"] == 1
    assert by_widths["backbone.layers.0.mixer.in_proj.weight"] == (
        1 / 16 if optimizer_type == "adamw" else 1 / 4
    )
    # x_proj's outputs are a rank that grows beside a state that does not, which only a base model shows.
    assert {name for name in by_model if by_widths[name] != pytest.approx(by_model[name])} <= {
        f"backbone.layers.{layer}.mixer.x_proj.weight" for layer in (0, 1)
    }


def test_split_fused_names_the_qkv_that_it_leaves_whole():
    with torch.device("meta"):
        model = hf.Phi3ForCausalLM(hf.Phi3Config(**SMALL, **BLOCKS, pad_token_id=0))
    with pytest.warns(UserWarning, match=r"parts of model.layers.0.self_attn.qkv_proj.weight") as caught:
        build_optimizer(model, optimizer_type="muon", split_fused=True)
    rule = {"pattern": re.search(r'"pattern": r"(.*?)"', str(caught[0].message))[1], "split": 3}
    splits = by_name(build_optimizer(model, optimizer_type="muon", split_fused=True, rules=[rule]), "split")
    assert {name.split(".")[-2]: split for name, split in splits.items() if split} == {
        "qkv_proj": 3,
        "gate_up_proj": 2,
    }
