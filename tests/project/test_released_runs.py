"""What 3e09dbd saved opens in an unchanged program, which then takes that release's next step."""

import pickle
import tarfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader

import fused_optim
from fused_optim import DynamicLossScaler, MultiOptimizer, load_checkpoint
from tests.support import checkpoints, public_objects
from tests.support.fixtures import FIXTURES
from tests.support.oracle import spacing
from tests.support.ranks import Ranks
from tests.support.released_runs import RUNS, SHARDED, STEPS, start_sharded, step, whole_weights
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:tests", "ignore:torch.distributed is disabled", "ignore:.*'up' has no effect"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURES / "runs_3e09dbd.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_as_released(weights, expected):
    """Another BLAS rounds otherwise, and a 16-bit weight may be either neighbour. A step is 1e-4 or more."""
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        allowed = 1e-6 + (spacing(expected[name].double(), weight.dtype) if weight.itemsize == 2 else 0)
        assert ((weight.double() - expected[name].double()).abs() <= allowed).all(), name


def tensors_of(state_dict):
    return state_dict.get("state") or {key: value for key, value in state_dict.items() if key[:6] == "state."}


def restarted(run, folder):
    """A new process of that program, with the saved weights."""
    model, optimizer = run.start()
    model.load_state_dict(torch.load(folder / "saved.pt")["model"])
    return model, optimizer


def assert_goes_on(folder, model, optimizer):
    saved = torch.load(folder / "saved.pt")
    assert_identical(tensors_of(optimizer.state_dict()), tensors_of(saved["optimizer"]))
    model.requires_grad_(True)
    step(model, optimizer, STEPS)
    expected = torch.load(folder / "next.pt")
    if RUNS[folder.name].history == "marked":  # that release decayed these, against the model's marks
        for name in ("up.weight", "embed.weight"):
            (group,) = (group for group in optimizer.param_groups if name in group["param_names"])
            expected[name] += group["lr"] * group["weight_decay"] * saved["model"][name]
    assert_as_released(whole_weights(model), expected)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_state_dict_and_a_pickle_open(root, name):
    model, optimizer = restarted(RUNS[name], root / name)
    optimizer.load_state_dict(torch.load(root / name / "saved.pt")["optimizer"])
    assert_goes_on(root / name, model, optimizer)
    assert_goes_on(root / name, *pickle.loads((root / name / "pickle").read_bytes()))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["nested", "flat"])
@pytest.mark.parametrize("name", RUNS)
def test_a_distributed_checkpoint_opens(root, name, form):
    run, folder = RUNS[name], root / name
    model, optimizer = restarted(run, folder)
    run.unfreeze(model, optimizer)
    checkpoints.plain_load(model, optimizer, folder / form, flat=form == "flat")
    assert_goes_on(folder, model, optimizer)

    has_names = isinstance(optimizer, MultiOptimizer) or "param_names" in optimizer.param_groups[0]
    if has_names or form == "nested":
        model, optimizer = restarted(run, folder)
        load_checkpoint(optimizer, folder / form)
        assert_goes_on(folder, model, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if not run.options])
def test_an_unchanged_program_saves_the_same_keys(root, tmp_path, name):
    model, optimizer = RUNS[name].start()
    step(model, optimizer, 0)
    RUNS[name].unfreeze(model, optimizer)
    step(model, optimizer, 1)
    folders = checkpoints.save(model, optimizer, tmp_path), root / name / "nested"
    now, then = (FileSystemReader(folder).read_metadata().state_dict_metadata.keys() for folder in folders)
    assert now == then


def resume_sharded(root):
    for layout, name in SHARDED:
        folder = root / f"{layout}-{name}"
        weights = torch.load(folder / "weights.pt")
        for source in ("nested", f"rank{dist.get_rank()}.pt"):
            model, config = start_sharded(layout, name)
            for param, values in zip(model.parameters(), weights["before"].values()):
                if layout == "fsdp2":
                    values = dist.tensor.distribute_tensor(values, param.device_mesh, param.placements)
                param.detach().copy_(values)
            optimizer = config.build_optimizer(model)
            if source == "nested":
                checkpoints.plain_load(model, optimizer, folder / source)
            else:
                optimizer.load_state_dict(torch.load(folder / source))
            step(model, optimizer, STEPS)
            assert_as_released(whole_weights(model), weights["after"])


@pytest.mark.e2e
def test_sharded_checkpoints_and_each_ranks_own_file_open(root):
    two = Ranks(2)
    try:
        two.run(resume_sharded, root=root)
    finally:
        two.stop()


@pytest.mark.e2e
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_trainers_checkpoint_opens(root, tmp_path, name):
    from tests.support.hugging_face import llama, trainer_of

    trainer = trainer_of(llama(layers=1), tmp_path, {"optimizer_type": name})
    trainer.train(resume_from_checkpoint=str(root / f"trainer-{name}"))
    final = torch.load(root / f"trainer-{name}" / "final.pt")
    # Four steps of 1e-3 or more, through a model whose BLAS may round otherwise.
    torch.testing.assert_close(whole_weights(trainer.model), final, rtol=0, atol=1e-4)


def test_the_other_public_objects_open(root):
    saved = torch.load(root / "objects.pt")
    for name, data in saved["pickles"].items():
        if name in public_objects.USES:
            found = public_objects.USES[name](pickle.loads(data))
            torch.testing.assert_close(found, saved["results"][name], rtol=1e-5, atol=1e-6)
        else:
            assert pickle.loads(data) is getattr(fused_optim, name)
    optimizer = public_objects.config().build_optimizer(public_objects.network())
    others = {
        "scheduler": public_objects.config().build_scheduler(optimizer),
        "loss scaler": DynamicLossScaler(),
    }
    for name, fresh in others.items():
        fresh.load_state_dict(saved["states"][name])
        assert fresh.state_dict() == saved["states"][name]
