"""Pretrains a T5 by span corruption, in mixed precision, with Muon or AdamW.

    python examples/pretrain_t5.py --checkpoints runs/t5
    torchrun --standalone --nproc-per-node 8 examples/pretrain_t5.py --checkpoints runs/t5 --preset base

Under torchrun it shards the model with FSDP2. It saves in the background, and when run again, on any number
of ranks, it goes on from its last checkpoint.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from span_corruption import corrupt
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm
from transformers import AutoTokenizer, ByT5Tokenizer, T5Config, T5ForConditionalGeneration

from fused_optim import OptimizerConfig
from fused_optim.demo.text import load_text, sample_windows

# Width, layers in each stack, and tokens in a window. Tiny reads bytes, and so needs no download.
PRESETS = {"tiny": (64, 2, 64), "mini": (256, 4, 256), "small": (512, 6, 512), "base": (768, 12, 512)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder that all ranks can reach")
    parser.add_argument("--preset", choices=PRESETS, default="tiny", help="0.3M, 16M, 60M or 220M parameters")
    parser.add_argument("--text", type=Path, nargs="+", help="UTF-8 files (default: Python's own library)")
    parser.add_argument("--optimizer", choices=("muon", "adamw"), default="muon")
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16, help="windows in a step, over all ranks")
    parser.add_argument("--save-every", type=int, default=100)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.save_every) < 1:
        parser.error("--steps, --batch and --save-every must be at least 1")
    if arguments.batch % int(os.environ.get("WORLD_SIZE", "1")):
        parser.error("the number of ranks must divide --batch")
    return arguments


def build_model(preset: str, vocabulary: int) -> T5ForConditionalGeneration:
    width, layers, _ = PRESETS[preset]
    sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": layers, "num_heads": width // 64}
    # A GPU's fused attention adds gradients in no fixed order. Without it, a resumed run repeats exactly.
    attention = {"attn_implementation": "eager"} if preset == "tiny" else {}
    config = T5Config(
        vocab_size=vocabulary,
        **sizes,
        **attention,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    torch.manual_seed(0)
    return T5ForConditionalGeneration(config)


def load_tokens(files: list[Path] | None, tokenizer: Any) -> Tensor:
    text = b"\n".join(map(Path.read_bytes, files)) if files else load_text()[0].numpy().tobytes()
    if isinstance(tokenizer, ByT5Tokenizer):
        return torch.frombuffer(bytearray(text), dtype=torch.uint8).short() + tokenizer.offset
    lines = tokenizer(text.decode(errors="replace").splitlines(), add_special_tokens=False, verbose=False)
    return torch.tensor([token for line in lines.input_ids for token in line], dtype=torch.int32)


def join_the_ranks(device: str) -> tuple[int, int, Any]:
    """This rank, their number, and a group for saving, which runs beside training's collectives."""
    if "WORLD_SIZE" not in os.environ:
        return 0, 1, None
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    return dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo")


def main() -> None:
    arguments, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    rank, ranks, savers = join_the_ranks(device)
    is_tiny, window = arguments.preset == "tiny", PRESETS[arguments.preset][2]
    tokenizer = ByT5Tokenizer() if is_tiny else AutoTokenizer.from_pretrained("google-t5/t5-small")
    sentinels = torch.tensor(tokenizer.convert_tokens_to_ids([f"<extra_id_{n}>" for n in range(100)]))
    tokens = load_tokens(arguments.text, tokenizer)
    if len(tokens) <= window:
        raise SystemExit(f"The text has {len(tokens)} tokens, but needs more than {window}.")

    model = build_model(arguments.preset, len(tokenizer)).to(device)
    if savers:
        mesh = init_device_mesh(device, (ranks,))
        for module in (*model.encoder.block, *model.decoder.block, model):
            fully_shard(module, mesh=mesh)
    config = OptimizerConfig(
        optimizer=arguments.optimizer,
        lr=arguments.lr,
        betas=(0.9, 0.95),
        clip_grad=1.0,
        total_training_steps=arguments.steps,
        lr_warmup_steps_ratio=0.05,
        lr_decay_style="cosine",
    )
    optimizer = config.build_optimizer(model, skip_nonfinite=True)
    scheduler = config.build_scheduler(optimizer)

    def state() -> dict[str, Any]:
        return dict(
            zip(("model", "optimizer"), get_state_dict(model, optimizer)), scheduler=scheduler.state_dict()
        )

    # The metadata is written last, so a checkpoint that has it is whole.
    if saved := sorted(arguments.checkpoints.glob("step-*/.metadata")):
        dcp.load(loaded := state(), checkpoint_id=saved[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        scheduler.load_state_dict(loaded["scheduler"])

    saving, done = None, scheduler.num_steps
    for step in tqdm(
        range(done + 1, arguments.steps + 1), initial=done, total=arguments.steps, disable=rank > 0
    ):
        generator = torch.Generator().manual_seed(step)  # so a resumed run meets the same batches
        windows = sample_windows(tokens, arguments.batch, window, generator)
        pairs = [corrupt(one, sentinels, tokenizer.eos_token_id, generator) for one in windows][rank::ranks]
        inputs, targets = (torch.stack(part).to(device) for part in zip(*pairs))
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=inputs, labels=targets).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

        if step % arguments.save_every == 0 or step == arguments.steps:
            if saving:
                saving.result()
            folder = arguments.checkpoints / f"step-{step:08}"
            saving = dcp.async_save(state(), checkpoint_id=folder, process_group=savers, no_dist=not savers)
            if savers:
                dist.all_reduce(loss := loss.detach() / ranks)
            if rank == 0:
                tqdm.write(f"step {step}: loss {loss.item():.6f}, gradient norm {optimizer.grad_norm:.6f}")
    if saving:
        saving.result()
    if savers:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
