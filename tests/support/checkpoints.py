"""Saves and loads a run of layouts.py through `torch.distributed.checkpoint`."""

import contextlib
import shutil
import tempfile

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from fused_optim import MultiOptimizer


@contextlib.contextmanager
def shared_folder():
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    yield folder[0]
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


def read(run, optimizer, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    is_stateful = isinstance(optimizer, MultiOptimizer)
    saved = optimizer if is_stateful else get_optimizer_state_dict(run.model, optimizer, options=options)
    return {"model": get_model_state_dict(run.model), "optimizer": saved}


def load(run, optimizer, folder, flat, alone=False):
    saved = read(run, optimizer, flat)
    dcp.load(saved, checkpoint_id=folder, no_dist=alone)
    set_model_state_dict(run.model, saved["model"])
    if saved["optimizer"] is not optimizer:
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        set_optimizer_state_dict(run.model, optimizer, saved["optimizer"], options=options)
