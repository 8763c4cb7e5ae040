"""μP in depth on each known block, against the same model with its last weights multiplied by hand."""

import copy
import pickle
import re

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from fused_optim import MuP, build_optimizer
from fused_optim.groups.known_blocks import BLOCKS
from tests.support.hugging_face import llama, trainer_of
from tests.support.tensors import assert_identical

MUP, TOKENS = MuP(depth=6, base_depth=2), torch.arange(3, 9)[None]

LLAMAS, POST_NORMS = "o_proj|down_proj", "post_attention_layernorm|post_feedforward_layernorm"
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
DEEPSEEK = EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
CROSS, HEADS = {"is_decoder": True, "add_cross_attention": True}, {"head_dim": 8}
T5 = {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 2}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
# Each has a regex for the parameters that end its branches, and what its config needs.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "olmo", "phi3", "granite"), (LLAMAS, {})),
    **dict.fromkeys(("smollm3", "stablelm", "cohere"), (LLAMAS, {})),
    **dict.fromkeys(("qwen3", "gemma", "ministral"), (LLAMAS, HEADS)),
    **dict.fromkeys(("mixtral", "gpt_oss"), (LLAMAS, EXPERTS | HEADS | {"num_local_experts": 4})),
    **dict.fromkeys(("qwen3_moe", "olmoe"), (LLAMAS, EXPERTS | {"num_experts": 4})),
    "qwen2_moe": (LLAMAS, EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8}),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), (LLAMAS, DEEPSEEK | LATENT)),
    "glm4_moe": (LLAMAS, DEEPSEEK),
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2", "olmo3"), (POST_NORMS, HEADS)),
    "glm4": ("post_self_attn_layernorm|post_mlp_layernorm", HEADS),
    "phi": ("dense|fc2", {}),
    "starcoder2": ("o_proj|c_proj", {}),
    "gpt2": ("c_proj", CROSS),
    "gpt_bigcode": ("c_proj", {}),
    "gptj": ("out_proj|fc_out", {"rotary_dim": 4}),
    **dict.fromkeys(("gpt_neox", "bloom", "falcon"), (r"dense\.|dense_4h_to_h", {})),
    "opt": ("out_proj|fc2", {"ffn_dim": 16, "word_embed_proj_dim": 16}),
    "bart": ("out_proj|fc2", BART),
    "bert": (r"output\.dense", CROSS),
    **dict.fromkeys(("roberta", "xlm-roberta", "electra"), (r"output\.dense", {})),
    "modernbert": ("Wo", {"cls_token_id": 1, "sep_token_id": 2}),
    "vit": ("o_proj|fc2", {"image_size": 8, "patch_size": 4}),
    **dict.fromkeys(("t5", "mt5"), (r"\.w?o\.", T5)),
}


def make(family):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **sizes | FAMILIES[family][1]))
    return randomized(model)


def randomized(model):
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return model.eval()


def scaled(model, mup=MUP, **options):
    mup.scale_residuals(model, **options)
    return model


def by_hand(model, pattern, *, offset=0):
    for name, param in model.named_parameters():
        if re.search(pattern, name):
            param.data = (param.data + offset) / 3 - offset
    return model


def output(model):
    config, noise = model.config, torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    if config.model_type == "vit":
        return model(noise)[0]
    if config.is_encoder_decoder:
        return model(TOKENS, decoder_input_ids=TOKENS)[0]
    if getattr(config, "add_cross_attention", False):
        return model(TOKENS, encoder_hidden_states=noise.view(1, -1, 16))[0]
    return model(TOKENS)[0]


@pytest.mark.filterwarnings("error:.*μP")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_scaled_saved_and_scaled_again(family, tmp_path):
    model, offset = scaled(make(family)), family in ("gemma2", "gemma3_text")
    expected = output(by_hand(make(family), FAMILIES[family][0], offset=int(offset)))
    assert not torch.allclose(output(make(family)), expected, atol=1e-3)
    torch.testing.assert_close(output(model), expected)

    model.save_pretrained(tmp_path)
    assert_identical(model.state_dict(), make(family).state_dict())
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(output(loaded), expected)
    torch.testing.assert_close(output(scaled(scaled(loaded))), expected)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_every_known_block_of_transformers_is_tested():
    tested = {f"transformers.{type(one).__name__}" for family in FAMILIES for one in make(family).modules()}
    assert {name for name in BLOCKS if name.startswith("transformers.")} <= tested


@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "gemma2", "olmo2", "gpt_neox", "bloom", "falcon", "opt"]
)
def test_with_a_vanishing_multiplier_the_blocks_do_nothing(family):
    states = scaled(make(family), MuP(depth=10**12, base_depth=1))(TOKENS, output_hidden_states=True)
    torch.testing.assert_close(states.hidden_states[1], states.hidden_states[0])


def test_timms_vision_transformer():
    from timm.models.vision_transformer import VisionTransformer

    model = randomized(VisionTransformer(8, 4, embed_dim=8, depth=2, num_heads=2, init_values=1.0))
    oracle, image = by_hand(copy.deepcopy(model), r"attn\.proj|fc2"), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(scaled(model)(image), oracle(image))


def test_bloom_raises_where_it_would_bypass_the_hook():
    model = hf.BloomModel(hf.BloomConfig(vocab_size=4, hidden_size=8, pretraining_tp=2, slow_but_exact=True))
    with pytest.raises(ValueError, match=r"dense is never called.*slow_but_exact"):
        scaled(model)


def test_an_unknown_family_needs_names_and_folds_only_known_layers(tmp_path):
    def helium():
        sizes = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        torch.manual_seed(0)
        config = hf.HeliumConfig(**sizes, vocab_size=16, intermediate_size=16, num_hidden_layers=1)
        return randomized(hf.HeliumModel(config))

    with pytest.raises(ValueError, match=r"layers\.0: .*HeliumDecoderLayer.*branches="):
        scaled(helium())
    with pytest.warns(UserWarning, match="self_attn: save_pretrained will raise"):
        model = scaled(helium(), branches=["self_attn", "mlp"])
    with pytest.raises(ValueError, match=r"self_attn: .*last linear layer"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    scaled(helium(), branches=LLAMAS).save_pretrained(tmp_path)
    torch.testing.assert_close(output(hf.AutoModel.from_pretrained(tmp_path)), output(model))


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("family", ["llama", "bert", "opt", "bloom"])
@pytest.mark.parametrize("is_scaled_first", [False, True])
def test_an_adapter_is_scaled_with_its_layer_and_survives_a_merge(family, is_scaled_first, tmp_path):
    expected = output(by_hand(with_lora(make(family)).merge_and_unload(), FAMILIES[family][0]))
    model = scaled(with_lora(scaled(make(family)) if is_scaled_first else make(family)))
    torch.testing.assert_close(output(model), expected)
    with pytest.raises(ValueError, match="Merge the adapter first"):
        model.get_base_model().save_pretrained(tmp_path)
    torch.testing.assert_close(output(merged := model.merge_and_unload()), expected)
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(output(type(merged).from_pretrained(tmp_path)), expected)


def test_an_optimizer_warns_of_an_adapter_that_came_after_the_multiplier():
    with pytest.warns(UserWarning, match=r"fc2\.lora_B\.default.*after adding any adapters"):
        build_optimizer(with_lora(scaled(make("opt"))), mup=MUP)


def test_an_optimizer_warns_if_only_the_inner_model_was_given(tmp_path):
    scaled((model := llama()).model)
    with pytest.warns(UserWarning, match="Call it on the whole model"):
        build_optimizer(model, mup=MUP)
    scaled(model).save_pretrained(tmp_path)
    torch.testing.assert_close(output(hf.LlamaForCausalLM.from_pretrained(tmp_path)), output(model))


def test_dora_raises_only_on_a_layer_that_is_hooked():
    with pytest.raises(ValueError, match=r"fc2 .*other than plain LoRA"):
        scaled(with_lora(make("opt"), use_dora=True))
    expected = output(by_hand(with_lora(make("llama"), use_dora=True).merge_and_unload(), LLAMAS))
    torch.testing.assert_close(output(scaled(with_lora(make("llama"), use_dora=True))), expected)


def test_a_branch_that_peft_has_copied_is_scaled():
    def adapted():
        return with_lora(make("olmo2"), modules_to_save=["post_attention_layernorm"])

    model, expected = scaled(scaled(adapted())), output(by_hand(adapted().merge_and_unload(), POST_NORMS))
    torch.testing.assert_close(output(model), expected)
    torch.testing.assert_close(output(model.merge_and_unload()), expected)


def test_gradient_checkpointing_changes_no_gradient():
    plain, recomputed = scaled(llama()), scaled(llama())
    recomputed.gradient_checkpointing_enable()
    for model in (plain, recomputed):
        model(TOKENS, labels=TOKENS).loss.backward()
    assert_identical([p.grad for p in recomputed.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize(("depth", "has_copies"), [(8, False), (6, True)])
def test_saved_files_load_exactly_but_only_with_the_same_multiplier(depth, has_copies, tmp_path):
    mup, other = MuP(depth=depth, base_depth=2), MuP(depth=4, base_depth=2)
    model = pickle.loads(pickle.dumps(copy.deepcopy(scaled(randomized(llama()), mup))))
    model.save_pretrained(tmp_path, max_shard_size=1000)
    saved = load_file(tmp_path / "model.safetensors")
    assert (len(saved) > len(model.state_dict()) + 1) == has_copies
    (resumed := scaled(llama(), mup)).load_state_dict(saved)
    assert_identical(resumed.state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="scale_residuals"):
        scaled(llama(), other).load_state_dict(saved)

    loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="was saved with its residual branches times"):
        scaled(loaded, other)
    with pytest.raises(ValueError, match="with the same branches"):
        scaled(loaded, mup, branches="mlp")
    torch.testing.assert_close(output(loaded), output(model))
    with pytest.raises(ValueError, match="If the weights are new"):
        scaled(hf.LlamaForCausalLM(hf.LlamaConfig.from_pretrained(tmp_path)), mup)


def test_folded_weights_never_get_the_multiplier_twice(tmp_path):
    (model := scaled(randomized(llama()))).save_pretrained(tmp_path)
    loaded, target = hf.LlamaForCausalLM.from_pretrained(tmp_path), scaled(llama())
    with pytest.raises(RuntimeError, match=r"layers\.0\.self_attn: .*without that multiplier"):
        target.load_state_dict(loaded.state_dict())
    target.load_state_dict(scaled(loaded).state_dict())
    torch.testing.assert_close(output(target), output(model))


def test_a_bare_dict_of_an_unscaled_model_loads_as_it_is():
    weights = dict(randomized(llama()).state_dict())
    (model := scaled(llama())).load_state_dict(weights)
    assert_identical(dict(model.state_dict()), weights)


def test_at_the_base_depth_the_saved_files_are_those_of_any_model(tmp_path):
    scaled(llama(), MuP(depth=2, base_depth=2)).save_pretrained(tmp_path / "scaled")
    llama().save_pretrained(tmp_path / "plain")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "scaled" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.e2e
def test_a_trainer_resumes_exactly_with_both_multipliers(tmp_path):
    mup = MuP(width=24, base_width=8, depth=6, base_depth=2)

    def trainer(model=None):
        if model is None:
            (model := llama()).config.tie_word_embeddings = True
            model.tie_weights()
        mup.scale_tied_logits(model)
        return trainer_of(scaled(model, mup), tmp_path, {"mup": mup})

    (unbroken := trainer()).train()
    expected, middle = output(unbroken.model.eval()), str(tmp_path / "checkpoint-4")
    last = hf.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-8")
    torch.testing.assert_close(output(last), expected)
    torch.testing.assert_close(output(trainer(last).model), expected)
    for resumed in (trainer(), trainer(hf.LlamaForCausalLM.from_pretrained(middle))):
        resumed.train(middle)
        assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
