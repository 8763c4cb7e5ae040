"""The fine-tuning example, and a tiny model in a folder for it."""

import importlib.util
from pathlib import Path

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "café", "was", "warm"]


def example():
    spec = importlib.util.spec_from_file_location(
        "finetune", Path(__file__).parents[2] / "examples/finetune.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tiny_model_and_text(folder):
    """Returns the example's arguments."""
    import tokenizers
    import transformers

    from tests.support.hugging_face import llama

    vocabulary = {word: number for number, word in enumerate(["?", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "tiny")
    llama(layers=1).bfloat16().save_pretrained(folder / "tiny")
    (folder / "text.txt").write_text(" ".join(WORDS * 40), encoding="utf-8")
    paths = {"model": "tiny", "text": "text.txt", "output": "run"}
    return [*(f"--{name}={folder / path}" for name, path in paths.items()), "--length=8"]
