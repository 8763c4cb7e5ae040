import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

pytest.register_assert_rewrite("tests.support")

from fused_optim import AdamW, Muon  # noqa: E402
from tests.support.interpreter import patch_the_language_once_a_launch  # noqa: E402
from tests.support.targets import HAS_GPU, HAS_TRITON, TARGETS  # noqa: E402

if HAS_TRITON and not HAS_GPU:
    patch_the_language_once_a_launch()

_UNTIMED = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, database=None, **_UNTIMED)
settings.register_profile("long", max_examples=2000, derandomize=False, **_UNTIMED)
settings.register_profile("unshrunk", settings.get_profile("quick"), phases=[Phase.generate])
settings.register_profile("brief", settings.get_profile("unshrunk"), max_examples=10)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--ranks", type=int, default=4, choices=(4, 8), help="processes in tests/distributed")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each backend, on each device that it can use here."""
    return request.param


@pytest.fixture(params=[AdamW, Muon])
def kind(request):
    return request.param
