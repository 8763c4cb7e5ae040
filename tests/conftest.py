import gc
import inspect
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

os.environ["FUSED_OPTIM_TUNING"] = "off"  # so that a GPU's results repeat; the tuning tests turn it on

if "PYTEST_XDIST_WORKER" in os.environ:  # or the workers' threads would spin, waiting for each other's cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")

from fused_optim import AdamW, Muon  # noqa: E402
from tests.cuda.fake.processes import Pools  # noqa: E402
from tests.support import tiers  # noqa: E402
from tests.support.interpreter import patch_the_language_once_a_launch  # noqa: E402
from tests.support.ranks import Ranks  # noqa: E402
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
    parser.addoption(
        "--ranks", type=int, default=4, choices=(4, 8), help="processes for the tests marked ranks"
    )
    parser.addoption("--all-variants", action="store_true", help="compile the rarer kernels for every GPU")
    parser.addoption(
        "--sample",
        action="store_true",
        help="run every tier, with this commit's share of the slow cases",
    )


def pytest_configure(config):
    if _is_plain(config):  # its tensors are tiny, and on a busy machine threads would spin for minutes
        torch.set_num_threads(1)
    if config.getoption("--sample") and "TEST_TURN" not in os.environ:
        os.environ["TEST_TURN"] = str(tiers.turn_of(config.rootpath))  # xdist's workers inherit it
    if not os.environ.get("TEST_TURN", "0").isdecimal():
        raise pytest.UsageError(f"TEST_TURN must be a whole number, but is {os.environ['TEST_TURN']!r}.")


def pytest_report_header(config):
    if config.getoption("--sample"):
        return f"sample: TEST_TURN={os.environ['TEST_TURN']} repeats this choice of cases"
    if _is_plain(config):
        return "tier: quick. CONTRIBUTING.md has the others."
    return None


def _is_plain(config):
    """Returns whether the command line chooses no tests, so that only the quick tier runs."""
    option = config.option
    chooses = option.file_or_dir or option.keyword or option.sample
    return not chooses and option.markexpr in ("not sweep", "quick")  # the first is from addopts


def pytest_ignore_collect(collection_path, config):
    if _is_plain(config) and collection_path.match("test_*.py") and tiers.imports_a_trainer(collection_path):
        return True
    return None


_SLOWER = {"interpreter", "compiles", "ranks", "fake_cuda", "e2e", "slow", "thorough", "huge"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    _mark_tiers(items)
    left_out = set()
    if _is_plain(config):
        left_out.update(item for item in items if not item.get_closest_marker("quick"))
    if config.getoption("--sample"):
        sampled = {} if HAS_GPU else tiers.SAMPLED_TIERS
        left_out.update(tiers.left_out_of_the_sample(items, int(os.environ["TEST_TURN"]), sampled))
        # A thorough case takes minutes. Started last, it would leave the other workers idle.
        items.sort(key=lambda item: not item.get_closest_marker("thorough"))
    if "huge" not in config.option.markexpr:
        for item in items:
            if item.get_closest_marker("huge") and not any(item.originalname in name for name in config.args):
                left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _mark_tiers(items):
    """Gives each test that is in no other tier the marker `quick` or `slow`."""
    unmarked = []
    for item in items:
        values = tiers.parameters_of(item).values()
        if any(getattr(value, "is_triton", False) for value in values):
            item.add_marker("interpreter")
        if _uses_a_gpu(item, values):
            item.add_marker("gpu")
        if not _SLOWER & {marker.name for marker in item.iter_markers()}:
            unmarked.append(item)
    surplus = set(tiers.surplus_of_cross_products(unmarked))
    for item in unmarked:
        item.add_marker("slow" if item in surplus or tiers.imports_a_trainer(item.path) else "quick")


def _uses_a_gpu(item, values):
    """Whether it would use one in pytest's own process: by its target, or else by what its module asks."""
    if item.get_closest_marker("ranks") or item.get_closest_marker("fake_cuda"):
        return False
    targets = [value for value in values if hasattr(value, "is_triton")]
    if targets:
        return any(target.is_triton or getattr(target, "device", None) == "cuda" for target in targets)
    return hasattr(item.module, "HAS_GPU") or item.path.name == "test_check.py"  # which checks every device


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, transformers and Lightning


@pytest.fixture(scope="session", autouse=True)
def ranks(request):
    """Its processes start when a test first needs them."""
    pool = Ranks(request.config.getoption("--ranks"), prefer_gpus=True)
    yield pool
    pool.stop()


@pytest.fixture(scope="session", autouse=True)
def fake_cuda_pools():
    pools = Pools()
    yield pools
    pools.stop()


def pytest_pyfunc_call(pyfuncitem):
    """A test that is marked `ranks` or `fake_cuda` runs in other processes, and not in pytest's own."""
    on_fake_cuda = pyfuncitem.get_closest_marker("fake_cuda")
    if not (on_fake_cuda or pyfuncitem.get_closest_marker("ranks")):
        return None
    function, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(function).parameters}
    if on_fake_cuda:
        fixtures["fake_cuda_pools"].run_test(function, arguments, **on_fake_cuda.kwargs)
    else:
        fixtures["ranks"].run(function, **arguments)
    return True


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


@pytest.fixture(autouse=True)
def _fewer_examples_in_the_interpreter(request, monkeypatch):
    """It is a hundred times as slow as the other backends."""
    name, parameters = "_hypothesis_internal_use_settings", getattr(request.node, "callspec", None)
    own = getattr(request.function, name, None)
    if own and parameters and parameters.params.get("target") == ("triton", "cpu"):
        fewer = settings(own, max_examples=max(min(own.max_examples, 5), own.max_examples // 8))
        monkeypatch.setattr(request.function, name, fewer)
