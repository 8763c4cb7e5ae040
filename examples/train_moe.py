"""Trains a small MoE transformer with FSDP2, expert parallelism and Muon, on CPUs or on GPUs.

    torchrun --standalone --nproc-per-node 4 examples/train_moe.py --checkpoints runs/moe

Run it again, with any number of ranks that `--ep` divides, and it goes on from its last checkpoint.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from moe_model import Transformer, shard
from torch.distributed.device_mesh import init_device_mesh

from fused_optim import OptimizerConfig, describe
from fused_optim.demo.text import load_text, sample_windows

CONTEXT, BATCH = 32, 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder that all ranks can reach")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=25)
    parser.add_argument(
        "--ep", type=int, default=2, choices=(1, 2, 4, 8), help="ranks that divide the experts"
    )
    arguments, ranks = parser.parse_args(), int(os.environ.get("WORLD_SIZE", "0"))
    if not ranks or ranks % arguments.ep or BATCH % ranks:
        parser.error(f"run it with torchrun, on a multiple of --ep={arguments.ep} ranks that divides {BATCH}")
    return arguments


def main() -> None:
    arguments, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = Transformer(CONTEXT).to(device)
    shard(
        model,
        init_device_mesh(device, (ranks,), mesh_dim_names=("dp",)),
        init_device_mesh(device, (ranks // arguments.ep, arguments.ep), mesh_dim_names=("efsdp", "ep")),
    )
    config = OptimizerConfig(
        optimizer="muon",
        lr=0.02,
        clip_grad=1.0,
        rules=[{"pattern": "qkv", "split": 3}],
        total_training_steps=arguments.steps,
        lr_warmup_steps_ratio=0.1,
        lr_decay_style="cosine",
    )
    optimizer = config.build_optimizer(model)
    scheduler = config.build_scheduler(optimizer)
    if rank == 0:
        print(describe(optimizer))

    training: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    # The metadata is written last, so a checkpoint that has it is whole.
    if saved := sorted(arguments.checkpoints.glob("step-*/.metadata")):
        dcp.load(training, checkpoint_id=saved[-1].parent)

    text, _ = load_text()
    for step in range(scheduler.num_steps + 1, arguments.steps + 1):
        windows = sample_windows(text, BATCH, CONTEXT + 1, torch.Generator().manual_seed(step))
        loss = model(windows.chunk(ranks)[rank].to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % arguments.save_every == 0 or step == arguments.steps:
            dcp.save(training, checkpoint_id=arguments.checkpoints / f"step-{step:08}")
            dist.all_reduce(loss := loss.detach() / ranks)
            if rank == 0:
                print(f"step {step}: loss {loss:.6f}, gradient norm {optimizer.grad_norm:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
