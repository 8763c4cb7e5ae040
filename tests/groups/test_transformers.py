"""Routing on real models. Each case lists by hand the matrices that Muon must get."""

import copy
import re

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from fused_optim import Muon, MuP, build_optimizer
from tests.support.models import by_name

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 50, "pad_token_id": 0}
GPT2 = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50, n_positions=8)
T5 = hf.T5Config(d_model=16, d_ff=24, d_kv=8, num_layers=2, num_heads=2, vocab_size=50)
BERT = hf.BertConfig(**SIZES, vocab_size=50)
VIT = hf.ViTConfig(**SIZES, image_size=8, patch_size=4)
QWEN = hf.Qwen3MoeConfig(**DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=12)
# In these two, the shape of one stack or the other fits both orders.
OSS = hf.GptOssConfig(**DECODER | {"intermediate_size": 16}, num_local_experts=4, num_experts_per_tok=2)
LLAMA4 = hf.Llama4TextConfig(
    **DECODER | {"intermediate_size": 8}, num_local_experts=4, intermediate_size_mlp=24
)

PROJECTIONS = r"_proj\.weight"
T5_BLOCKS = r"(Attention\.[qkvo]|DenseReluDense\.w[io])\.weight"
BERT_BLOCKS = r"(layer\..*(query|key|value|dense)|pooler\.dense)\.weight"
VIT_BLOCKS = r"(layers?\..*(_proj|fc\d|query|key|value|dense)|projection)\.weight"
EXPERTS = r"experts\.(gate_up|down)_proj"


def llama(kind=hf.LlamaForCausalLM, **options):
    return kind(hf.LlamaConfig(**DECODER, **options))


def lora(model, *targets, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets), **options))


CASES = {
    "llama": (llama, PROJECTIONS, None),
    "llama-tied": (lambda: llama(tie_word_embeddings=True), PROJECTIONS, None),
    "llama-trunk": (lambda: llama(hf.LlamaModel), PROJECTIONS, None),
    "llama-score": (lambda: llama(hf.LlamaForSequenceClassification), PROJECTIONS, None),
    "llama-in-a-module": (lambda: nn.ModuleDict({"policy": llama()}), PROJECTIONS, None),
    "gpt2": (lambda: hf.GPT2LMHeadModel(GPT2), None, r"c_(attn|proj|fc)\.weight"),
    "gpt2-two-heads": (lambda: hf.GPT2DoubleHeadsModel(GPT2), None, r"c_(attn|proj|fc)\.weight"),
    "t5": (lambda: hf.T5ForConditionalGeneration(T5), T5_BLOCKS, None),
    "t5-classifier": (lambda: hf.T5ForSequenceClassification(T5), T5_BLOCKS, None),
    "t5-answers": (lambda: hf.T5ForQuestionAnswering(T5), T5_BLOCKS, None),
    "bert": (lambda: hf.BertForPreTraining(BERT), BERT_BLOCKS, None),
    "bert-classifier": (lambda: hf.BertForSequenceClassification(BERT), BERT_BLOCKS, None),
    "vit": (lambda: hf.ViTForImageClassification(VIT), VIT_BLOCKS, None),
    "vit-masked": (lambda: hf.ViTForMaskedImageModeling(VIT), VIT_BLOCKS, None),
    "qwen3-moe": (lambda: hf.Qwen3MoeForCausalLM(QWEN), f"{PROJECTIONS}|{EXPERTS}", None),
    "gpt-oss": (lambda: hf.GptOssForCausalLM(OSS), PROJECTIONS, EXPERTS),
    "llama4": (lambda: hf.Llama4ForCausalLM(LLAMA4), PROJECTIONS, EXPERTS),
    "lora": (
        lambda: lora(llama(), "q_proj", "embed_tokens", "lm_head"),
        r"q_proj\.lora_[AB]\.default\.weight",
        None,
    ),
    "dora-score": (
        lambda: lora(llama(hf.LlamaForSequenceClassification), "v_proj", task_type="SEQ_CLS", use_dora=True),
        r"lora_[AB]\.default\.weight",
        None,
    ),
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("case", CASES)
def test_hidden_matrices_get_muon_in_their_stored_order_and_the_rest_adamw(case):
    build, plain, transposed = CASES[case]
    model = build()
    trainable = [name for name, param in model.named_parameters() if param.requires_grad]
    expected = dict.fromkeys(trainable, (False, False))
    for pattern, route in ((plain, (True, False)), (transposed, (True, True))):
        if pattern:
            matching = [name for name in trainable if re.search(f"({pattern})$", name)]
            assert matching
            expected |= dict.fromkeys(matching, route)
    for optimizer in (Muon(model), build_optimizer(model, optimizer_type="muon")):
        rules, orders = by_name(optimizer, "use_muon"), by_name(optimizer, "transposed")
        assert {name: (rules[name], orders[name]) for name in rules} == expected


@pytest.mark.parametrize(
    ("case", "name", "parts"),
    [
        ("gpt2", "transformer.h.0.attn.c_attn.weight", lambda w: [part.T for part in w.chunk(3, 1)]),
        ("qwen3-moe", "model.layers.0.mlp.experts.gate_up_proj", lambda w: w[1].chunk(2)),
        ("gpt-oss", "model.layers.0.mlp.experts.gate_up_proj", lambda w: [w[1, :, i::2].T for i in (0, 1)]),
        ("llama4", "model.layers.0.feed_forward.experts.gate_up_proj", lambda w: w[1].T.chunk(2)),
    ],
)
@pytest.mark.parametrize("by_rule", [False, True])
def test_a_split_weight_moves_as_its_parts_would_alone(case, name, parts, by_rule):
    model = CASES[case][0]()
    fused = model.get_parameter(name)
    fused.grad = torch.randn_like(fused)
    apart = [nn.Parameter(part.detach().clone()) for part in parts(fused)]
    for param, grad in zip(apart, parts(fused.grad)):
        param.grad = grad.clone()
    options = {"lr": 0.1, "weight_decay": 0.1, "adjust_lr_fn": "spectral_unclamped"}
    asked = {"rules": [{"pattern": f"{name}$", "split": len(apart)}]} if by_rule else {"split_fused": True}
    build_optimizer(model, optimizer_type="muon", **asked, **options).step()
    Muon(apart, **options).step()
    torch.testing.assert_close(list(parts(fused)), apart)


@pytest.mark.parametrize("case", ["llama", "gpt2", "t5", "qwen3-moe", "gpt-oss", "llama4"])
def test_a_few_steps_lower_the_loss(case):
    model, tokens, losses = CASES[case][0]().eval(), torch.randint(1, 50, (2, 8)), []
    optimizer = build_optimizer(model, 0.02, optimizer_type="muon", max_grad_norm=1.0)
    for _ in range(5):
        inputs = {"decoder_input_ids": tokens} if case == "t5" else {}
        loss = model(tokens, labels=tokens, **inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.filterwarnings("ignore:.*logits need a multiplier")
def test_a_head_tied_across_pipeline_stages_gets_its_embeddings_lr():
    whole = llama(tie_word_embeddings=True)
    last_stage = copy.deepcopy(whole)
    last_stage.model.embed_tokens = None
    first, last = (by_name(build_optimizer(model, mup=MuP()), "lr") for model in (whole, last_stage))
    assert last["lm_head.weight"] == first["model.embed_tokens.weight"] == 1e-3


def test_the_widths_alone_give_what_the_base_model_does():
    def build(width, layers):
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        return hf.ViTForImageClassification(hf.ViTConfig(**SIZES | sizes, image_size=8, patch_size=4))

    with torch.device("meta"):
        base, model = build(16, 1), build(64, 3)
    for rule in ("adamw", "muon"):
        by_widths, by_model = (
            build_optimizer(model, optimizer_type=rule, mup=mup)
            for mup in (MuP(width=64, base_width=16), MuP(base_model=base))
        )
        for key in ("lr", "weight_decay"):
            assert by_name(by_widths, key) == pytest.approx(by_name(by_model, key))


@pytest.mark.parametrize("case", ["llama-tied", "gpt2"])
def test_a_fused_loss_that_reads_a_tied_head_gets_the_models_own_logits(case):
    model, tokens = CASES[case][0]().eval(), torch.randint(1, 50, (2, 8))
    expected = model(tokens).logits / 8
    MuP(width=16, base_width=2).scale_tied_logits(model)
    for one in (model, copy.deepcopy(model)):
        torch.testing.assert_close(one(tokens).logits, expected)
        torch.testing.assert_close(one.base_model(tokens)[0] @ one.lm_head.weight.T, expected)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_tied_logits_are_scaled_where_peft_has_copied_the_head():
    model = lora(llama(tie_word_embeddings=True), "q_proj", modules_to_save=["lm_head"])
    before = model(tokens := torch.arange(6)[None]).logits
    assert MuP(width=16, base_width=4).scale_tied_logits(model) == 0.25
    torch.testing.assert_close(model(tokens).logits, before / 4)
