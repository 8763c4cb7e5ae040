"""The fixture is a release's own output. Never write it again."""

import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import fused_optim
from tests.support.fixtures import released
from tests.support.public_objects import USES

SAVED = released("pickles_6b9f649.pt")
PICKLES = {name: data.numpy().tobytes() for name, data in SAVED["pickles"].items()}
ON_A_MESH = "a Muon on a mesh of one rank"


def assert_as_released(found, name):
    # Another BLAS rounds otherwise. A step moves a weight by 1e-4 or more.
    torch.testing.assert_close(found, SAVED["results"][name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", sorted(PICKLES.keys() - {*USES, ON_A_MESH}))
def test_a_pickled_class_or_function_is_todays(name):
    assert pickle.loads(PICKLES[name]) is getattr(fused_optim, name)


@pytest.mark.parametrize("name", USES)
def test_a_pickled_object_carries_on_as_it_did(name):
    again = pickle.dumps(pickle.loads(PICKLES[name]))
    for data in (PICKLES[name], again):
        assert_as_released(USES[name](pickle.loads(data)), name)


def test_an_optimizer_on_a_mesh_of_one_rank_carries_on():
    """That is the only process_group that can be pickled."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_as_released(USES["a Muon"](pickle.loads(PICKLES[ON_A_MESH])), ON_A_MESH)
    finally:
        dist.destroy_process_group()


@pytest.mark.e2e
def test_a_process_that_has_not_imported_the_package_loads_them():
    program = "import pickle, sys; [pickle.loads(data) for data in pickle.load(sys.stdin.buffer)]"
    first = PICKLES["describe"]  # whose module has moved
    subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps([first, *PICKLES.values()]), check=True
    )
