"""A tiny model of any Hugging Face family. Importing this does not import transformers."""

import torch

MLA = {
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "num_key_value_heads": 4,
}


def tiny(family, **changes):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, vocab_size=16, pad_token_id=0, **sizes | changes)
    model = transformers.AutoModel.from_config(config).eval()
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.5)
    return model
