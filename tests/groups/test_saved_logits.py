"""A model whose tied logits μP scales gives the same logits wherever it is loaded, or the load raises."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from fused_optim import MuP
from fused_optim.groups import saved_logits
from tests.support.models import Moe
from tests.support.tensors import assert_identical, through_a_file

TOKENS = torch.arange(1, 6)
MUP = MuP(width=24, base_width=8)


def scaled(model, mup=MUP):
    mup.scale_tied_logits(model)
    return model


@pytest.mark.parametrize("carry", [lambda saved: saved, through_a_file, copy.deepcopy])
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_only_into_a_model_with_the_same_factor(carry, assign):
    model = scaled(Moe(tied=True))
    model.embed.weight.data.normal_()
    saved = carry(model.state_dict())
    assert list(saved) == list(Moe(tied=True).state_dict())
    for _ in range(2):
        (same := scaled(Moe(tied=True))).load_state_dict(saved, assign=assign)
        assert_identical(same(TOKENS), model(TOKENS))
        for other in (Moe(tied=True), scaled(Moe(tied=True), MuP())):
            with pytest.raises(
                RuntimeError, match=r"multiplies the tied logits by 0\.333.*scale_tied_logits"
            ):
                other.load_state_dict(saved, strict=False, assign=assign)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_factor_and_so_does_its_state_dict(clone):
    other = clone(model := scaled(Moe(tied=True)))
    assert_identical(other(TOKENS), model(TOKENS))
    with pytest.raises(RuntimeError, match="scale_tied_logits"):
        Moe(tied=True).load_state_dict(other.state_dict())


def test_a_state_dict_that_does_not_know_its_factor_loads():
    scaled(Moe(tied=True)).load_state_dict(Moe(tied=True).state_dict())
    Moe(tied=True).load_state_dict(scaled(Moe(tied=True), MuP(width=8, base_width=8)).state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_distributed_checkpoint_has_the_same_keys_and_resumes(tmp_path):
    (before := Moe(tied=True)).embed.weight.data.normal_()
    dcp.save(before.state_dict(), checkpoint_id=tmp_path)
    for read in (torch.nn.Module.state_dict, get_model_state_dict):
        template = read(resumed := scaled(Moe(tied=True)))
        dcp.load(template, checkpoint_id=tmp_path)
        set_model_state_dict(resumed, template)
        assert_identical(resumed(TOKENS), scaled(before)(TOKENS))


def test_the_hooks_that_older_pickles_name_still_mark_and_accept():
    model = Moe(tied=True)
    vars(model.out)["_fused_optim_saved_logit_scale"] = 0.5
    model.out.register_state_dict_post_hook(saved_logits._mark)
    model.out.register_load_state_dict_pre_hook(saved_logits._accept)
    model.load_state_dict(saved := model.state_dict())
    with pytest.raises(RuntimeError, match=r"multiplies the tied logits by 0\.5"):
        Moe(tied=True).load_state_dict(saved)


def pretrained(family):
    import transformers as hf

    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "t5":
        return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, d_ff=16, d_kv=8, decoder_start_token_id=0))
    if family == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    sizes |= {"intermediate_size": 16, "tie_word_embeddings": True}
    if family == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_save_pretrained_writes_a_model_that_needs_no_hook_and_that_resumes(tmp_path, family):
    from safetensors.torch import load_file

    def logits(model):
        return model.eval()(TOKENS[None], labels=TOKENS[None]).logits

    model = pickle.loads(pickle.dumps(copy.deepcopy(scaled(pretrained(family)))))
    expected = logits(model)
    model.save_pretrained(tmp_path, max_shard_size=1000)
    assert model.config.tie_word_embeddings
    assert_identical(logits(model), expected)

    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(logits(loaded), expected)
    with pytest.raises(ValueError, match="was saved with its logits times"):
        MuP(width=7, base_width=1).scale_tied_logits(loaded)
    resumed = scaled(pretrained(family))
    resumed.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    # Older pickles name these two hooks.
    saved_logits._save_pretrained(model, tmp_path / "older")
    saved_logits._drop_untied_head(model, weights := load_file(tmp_path / "older/model.safetensors"), "")
    (older := scaled(pretrained(family))).load_state_dict(weights, strict=False)
    for one in (scaled(loaded), resumed, older):
        assert one.get_output_embeddings().weight is one.get_input_embeddings().weight
        assert_identical(logits(one), expected)
    loaded.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path / "again")), expected)
