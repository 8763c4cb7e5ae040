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
def shared_folder(group=None):
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder, group=group)
    yield folder[0]
    dist.barrier(group)
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


def read(run, optimizer, flat):
    return {"model": get_model_state_dict(run.model), "optimizer": _saved_form(run.model, optimizer, flat)}


def load(run, optimizer, folder, flat, alone=False):
    saved = read(run, optimizer, flat)
    dcp.load(saved, checkpoint_id=folder, no_dist=alone)
    set_model_state_dict(run.model, saved["model"])
    if saved["optimizer"] is not optimizer:
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        set_optimizer_state_dict(run.model, optimizer, saved["optimizer"], options=options)


def plain_load(model, optimizer, folder, flat=False):
    """torch's own recipe, for a folder from `save`."""
    template = {"optimizer": _saved_form(model, optimizer, flat)}
    dcp.load(template, checkpoint_id=folder)
    if template["optimizer"] is not optimizer:
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        set_optimizer_state_dict(model, optimizer, template["optimizer"], options=options)


def save(model, optimizer, folder, flat=False):
    dcp.save({"optimizer": _saved_form(model, optimizer, flat)}, checkpoint_id=folder)
    return folder


def _saved_form(model, optimizer, flat):
    if isinstance(optimizer, MultiOptimizer):
        return optimizer
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return get_optimizer_state_dict(model, optimizer, options=options)
