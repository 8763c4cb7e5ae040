"""A random walk: one seeded program, run plainly and again with detours that must change no bit.

python -m tests.fuzz.walk 1000            # that many seeds in one process
python -m tests.fuzz.walk 100 --ranks     # on 2 to 4 ranks, with a resume on another number
"""

import argparse
import contextlib
import copy
import io
import math
import pickle
import random
import tempfile
import traceback
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from fused_optim import (
    AdamW,
    AdEMAMix,
    MultiOptimizer,
    Muon,
    OptimizerParamScheduler,
    build_optimizer,
    describe,
    fuse,
    load_checkpoint,
)
from fused_optim.adopt import adopt_state
from tests.support.checkpoints import shared_folder
from tests.support.host_memory import streaming_in_small_buckets
from tests.support.ranks import Ranks
from tests.support.rules import adam_rule
from tests.support.tensors import assert_identical

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
LAYERS = ("embed", "a", "b", "norm", "up", "head", "adapter")
MAY_START_FROZEN = ("b", "norm", "up", "adapter")
RULES = [{"pattern": r"^b\.|embed", "lr_scale": 2}, {"pattern": r"^a\.weight", "split": 2}]
SCHEDULERS = {
    "none": lambda optimizer: None,
    "torch's": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up),
    "cycling": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 40),
    "ours": lambda o: OptimizerParamScheduler(
        o, 0.01, 0.05, 0.01, 2, 9, "cosine", 0.1, 0.1, None, "constant"
    ),
}
CLASSES = {"AdamW": AdamW, "Muon": Muon, "AdEMAMix": AdEMAMix, "fused": fuse(adam_rule, "exp_avg_sq")}
TORCHS = ("torch's", "cycling")
SETTINGS = {"max_grad_norm": (None, 2.0), "skip_above": (None, 100.0), "skip_above_median": (None, 3.0)}
GROUP_OPTIONS = {"ema_decay": (None, 0.8), "cautious_weight_decay": (False, True), "maximize": (False, True)}


def warm_up(step):
    return min(1, (1 + step) / 4)


def draw_config(rng, dtypes):
    options = {name: rng.choice((None, *values)) for name, values in SETTINGS.items()}
    options |= {"ema_decay": rng.choice(GROUP_OPTIONS["ema_decay"]), "hyperball": rng.random() < 0.2}
    if (dtype := rng.choice(dtypes)) != FP64:
        masters = [None, None, "float32", "nearest", *["remainder"] * (dtype != FP16)]
        options |= {
            "master_weights": rng.choice(masters),
            "state_dtype": rng.choice([None, None, BF16, "int8"]),
        }
    way = rng.choice([*CLASSES, "Muon", "builder", "children"])
    if way in ("Muon", "builder", "children"):
        options |= {"algorithm": rng.choice(["muon", "normuon", "polora"])}
        options |= {"other_algorithm": rng.choice([None, None, "lion", "ademamix"])}
    schedulers = [name for name in SCHEDULERS if (way, name) != ("fused", "cycling")]  # which needs betas
    rules = rng.choice([None, RULES])
    if way in ("Muon", "builder") and rng.random() < 0.2:
        rules = [{"pattern": "embed", "algorithm": "sinkhorn"}, *RULES]
    return {
        "way": way,
        "dtype": dtype,
        "options": options | {"rules": rules, "decay_vectors": rng.random() < 0.5},
        "frozen": [name for name in MAY_START_FROZEN if rng.random() < 0.4],
        "scheduler": (scheduler := rng.choice(schedulers)),
        "has_tensor_lr": scheduler == "none" and rng.random() < 0.5,
    }


def draw_program(rng, config, length=14):
    """Returns events, each a method of `Run` with its arguments."""
    addable = [] if config["way"] == "children" or config["scheduler"] in TORCHS else list(config["frozen"])
    program = []
    for _ in range(length):
        kind = rng.choice(["step"] * 8 + ["freeze"] * 2 + ["add", "setting", "option", "cast", "scale", "lr"])
        if kind == "step":
            idle = rng.choice([(), (), rng.sample(LAYERS, 2), ("a", "b", "up"), LAYERS])
            program.append((kind, rng.getrandbits(30), tuple(idle), rng.choice([1, 1, 1, 1, 1e3, math.nan])))
        elif kind == "freeze":
            program.append((kind, rng.choice(LAYERS), rng.random() < 0.3))
        elif kind == "add" and addable:
            program.append((kind, addable.pop()))
        elif kind in ("setting", "option"):
            name, values = rng.choice(list((SETTINGS if kind == "setting" else GROUP_OPTIONS).items()))
            program.append((kind, name, rng.choice(values)))
        elif kind == "cast" and config["dtype"] in (BF16, FP32):
            # A load fits the state to the new dtype, as a step does, so it is not cast back before one.
            program += [(kind, rng.choice([BF16, FP32])), ("step", rng.getrandbits(30), (), 1)]
        elif kind == "scale":
            program.append((kind, rng.choice(["embed", "head"]), rng.choice([0.5, 1.003])))
        elif kind == "lr" and config["scheduler"] == "none":
            program.append((kind, rng.choice([0.5, 1.5])))
    return [*program, ("freeze", "b", False), ("step", 0, (), 1), ("step", 1, (), 1)]


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not dist.is_initialized())


class Run:
    """One process of a training program. `layout` is "alone", "replicas", "zero" or "shards", on `mesh`."""

    def __init__(self, config, layout="alone", mesh=None):
        self.config, self.layout, self.mesh = config, layout, mesh
        self.group = mesh and mesh.get_group()
        self.added, self.settings, self.group_options = [], {}, {}
        self.in_backward = self.tracks = False
        self.start(config["dtype"])

    def start(self, dtype, repeats_settings=True):
        torch.manual_seed(0)
        modules = nn.Embedding(7, 8), nn.Linear(8, 12), nn.Linear(12, 8), nn.LayerNorm(8)
        modules += nn.Conv1d(8, 6, 2, bias=False), nn.Linear(6, 5)
        modules += (nn.ParameterDict({"lora_A": torch.randn(3, 9), "lora_B": torch.zeros(7, 3)}),)
        self.model = model = nn.ModuleDict(zip(LAYERS, modules)).to(dtype)
        for name, layer in model.items():
            for key, param in layer.named_parameters():
                setattr(
                    layer, key, nn.Parameter(self.placed(param.detach()), name not in self.config["frozen"])
                )
        lr = torch.tensor(0.05, dtype=FP64) if self.config["has_tensor_lr"] else 0.05
        options = self.config["options"] | {"lr": lr, "weight_decay": 0.1}
        if not repeats_settings:  # which the checkpoint has
            options = {
                k: v for k, v in options.items() if k not in (*SETTINGS, "master_weights", "state_dtype")
            }
        if self.mesh:
            options |= {"process_group": self.group, "use_distributed_optimizer": self.layout == "zero"}
        self.optimizer = self.build(model, options)
        self.scheduler = SCHEDULERS[self.config["scheduler"]](self.optimizer)

    def build(self, model, options):
        if (way := self.config["way"]) in CLASSES:
            return CLASSES[way](model, **options)
        if way == "builder":
            return build_optimizer(model, optimizer_type="muon", **options)
        children = {}
        for key, layers in {"hidden": ("a", "b", "up", "adapter"), "rest": ("embed", "norm", "head")}.items():
            groups = [{"params": [param for layer in layers for param in model[layer].parameters()]}]
            children[key] = build_optimizer(model, optimizer_type="muon", param_groups=groups, **options)
        return MultiOptimizer(model, children)

    def placed(self, values):
        if self.layout != "shards":
            return values
        return distribute_tensor(values, self.mesh, [Shard(0)], src_data_rank=None)

    @property
    def children(self):
        return getattr(self.optimizer, "optimizers_dict", {"": self.optimizer}).values()

    # The program's events

    def step(self, seed, idle, factor):
        terms = []
        for name, param in self.model.named_parameters():
            if param.requires_grad and name.partition(".")[0] not in idle:
                generator = torch.Generator().manual_seed(seed + zlib.crc32(name.encode()))
                grad = torch.randn(param.shape, generator=generator) * (factor if name == "a.weight" else 1)
                terms.append((param * self.placed(grad.to(param.dtype))).sum())
        loss = sum(term.to_local() if isinstance(term, DTensor) else term for term in terms)
        self.optimizer.track_norms = self.tracks
        needs_all = any(getattr(self.optimizer, name) for name in SETTINGS)
        needs_all |= self.config["options"].get("algorithm") == "polora"
        if self.in_backward and terms and not needs_all and self.layout in ("alone", "shards"):
            with self.optimizer.step_in_backward(buckets=3):
                loss.backward()
        else:
            if terms:
                loss.backward()
            self.optimizer.step()
            self.model.zero_grad()
        if self.tracks:
            self.optimizer.norms()
        self.optimizer.track_norms = self.in_backward = self.tracks = False
        if self.scheduler:
            self.scheduler.step()

    def freeze(self, layer, is_frozen):
        self.model[layer].requires_grad_(not is_frozen)

    def add(self, layer):
        self.optimizer.add_param_group(
            {"params": self.model[layer].requires_grad_().parameters(), "lr": 0.02}
        )
        self.added.append(layer)

    def setting(self, name, value):
        setattr(self.optimizer, name, value)
        self.settings[name] = value

    def option(self, name, value):
        self.group_options[name] = value
        for child in self.children:
            child.defaults[name] = value
            for group in child.param_groups:
                group[name] = value

    def cast(self, dtype):
        if self.layout != "shards":  # whose parameters a cast would replace
            self.model.to(dtype)

    def scale(self, layer, factor):
        self.optimizer.scale_weight_(self.model[layer].weight, factor)

    def lr(self, factor):
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    # Detours

    def restart(self, repeats_settings):
        """Starts the program again, with the weights and all that its own code had set, but no state."""
        old, schedule = self.model, self.scheduler and through_a_file(self.scheduler.state_dict())
        self.start(old["a"].weight.dtype, repeats_settings)
        self.model.load_state_dict(old.state_dict())
        for layer in self.model:
            self.freeze(layer, not next(old[layer].parameters()).requires_grad)
        for child in self.children:
            child.defaults.update(self.group_options)
        for name, value in self.settings.items() if repeats_settings else ():
            setattr(self.optimizer, name, value)
        return lambda: schedule and self.scheduler.load_state_dict(schedule)

    def resume_from_a_file(self, rng):
        saved = through_a_file(self.optimizer.state_dict())
        finish = self.restart(rng.random() < 0.5)
        self.optimizer.load_state_dict(saved)
        finish()

    def resume_from_one_ranks_file(self, rng):
        self.optimizer.consolidate_state_dict()
        saved = [through_a_file(self.optimizer.state_dict())]
        if self.mesh:
            dist.broadcast_object_list(saved, group=self.group, group_src=0)
        finish = self.restart(True)
        self.optimizer.load_state_dict(saved[0])
        finish()

    def saved_form(self, is_flat):
        if isinstance(self.optimizer, MultiOptimizer):
            return self.optimizer.state_dict()
        options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
        return get_optimizer_state_dict(self.model, self.optimizer, options=options)

    def resume_from_a_folder(self, rng):
        # torch's functions know only the trainable parameters of the model.
        is_torchs = rng.random() < 0.5 and all(param.requires_grad for param in self.model.parameters())
        saved = self.saved_form(is_flat=False) if is_torchs else self.optimizer.state_dict()
        with self.folder() as folder:
            dcp.save(
                {"optimizer": saved}, checkpoint_id=folder, process_group=self.group, no_dist=not self.mesh
            )
            finish = self.restart(rng.random() < 0.5)
            load_checkpoint(self.optimizer, folder)
        finish()

    def folder(self):
        return shared_folder(self.group) if self.mesh else tempfile.TemporaryDirectory()

    def load_its_own_state(self, rng):
        way = rng.choice(["live", "file", "keep_options", "nested", "flat"])
        if way in ("nested", "flat") and not isinstance(self.optimizer, MultiOptimizer):
            if all(param.requires_grad for param in self.model.parameters()):
                options = StateDictOptions(flatten_optimizer_state_dict=way == "flat")
                set_optimizer_state_dict(
                    self.model, self.optimizer, self.saved_form(way == "flat"), options=options
                )
            return
        saved = self.optimizer.state_dict()
        saved = saved if way == "live" else through_a_file(saved)
        keeps = (
            way == "keep_options" and self.config["scheduler"] not in TORCHS
        )  # whose rates it would work out
        self.optimizer.load_state_dict(saved, keep_options=keeps)

    def go_on_with_a_copy(self, rng):
        parts = self.model, self.optimizer, self.scheduler
        if self.layout == "alone" and rng.random() < 0.5:
            self.model, self.optimizer, self.scheduler = pickle.loads(pickle.dumps(parts))
        elif self.layout in ("alone", "replicas"):
            self.model, self.optimizer, self.scheduler = copy.deepcopy(parts)

    def adopt_from_a_twin(self, rng):
        """Hands the state to a copy of the optimizer on the same model, forgets it, and takes it back."""
        model = self.model
        shared = [model, *model.parameters(), *(layer._parameters for layer in model.modules())]
        twin = copy.deepcopy(self.optimizer, {id(one): one for one in shared})
        for child in self.children:
            run = child._runtime.run
            run.store.entries.clear()
            run.store.rng_counter, run.store.scalings, run.recent_norms = None, {}, None
        adopt_state(
            self.optimizer, *rng.choice([[twin], getattr(twin, "optimizers_dict", {"": twin}).values()])
        )

    def offload(self, rng):
        self.optimizer.offload()
        if rng.random() < 0.5:
            self.optimizer.reload()

    def look_at_the_averages(self, rng):
        with contextlib.suppress(ZeroDivisionError):
            try:
                with self.optimizer.averaged():
                    self.model.state_dict()
                    1 / rng.randrange(2)
            except ValueError as error:
                assert "needs moving averages" in str(error)  # noqa: PT017

    def read(self, rng):
        optimizer = self.optimizer
        reads = [optimizer.state_dict, lambda: dict(optimizer.state), lambda: describe(optimizer)]
        reads += [lambda: (optimizer.grad_norm, optimizer.skipped_steps, optimizer.scope_norms)]
        rng.choice(reads)()

    def track_norms(self, rng):
        self.tracks = True

    def step_in_backward(self, rng):
        self.in_backward = True

    def be_refused(self, rng):
        child, weight = next(iter(self.children)), self.model["a"].weight

        def load_damaged():
            saved = through_a_file(child.state_dict())
            saved["state"][len(saved["state"]) // 2] = {"step": 1, "exp_avg": 1, "momentum_buffer": 1}
            saved["param_groups"][-1]["lr"] = -1.0
            child.load_state_dict(saved)

        def step_with_a_bad_option():
            group, before = child.param_groups[0], child.param_groups[0]["maximize"]
            try:
                group["maximize"] = -1.0
                self.optimizer.step()
            finally:
                group["maximize"] = before

        calls = [load_damaged, step_with_a_bad_option, lambda: child.add_param_group({"params": [weight]})]
        calls += [lambda: self.optimizer.scale_weight_(weight, math.nan)]
        with pytest.raises((ValueError, RuntimeError)):
            rng.choice(calls)()

    def result(self):
        saved = self.optimizer.state_dict()
        if "param_groups" in saved:
            names = [name for group in saved["param_groups"] for name in group["param_names"]]
            saved = {
                f"state.{names[i]}.{k}": v for i, entry in saved["state"].items() for k, v in entry.items()
            }
        state = {key: whole(saved[key]) for key in sorted(saved) if key.startswith("state.")}
        # A read makes the entries of trainable parameters. Those that were then frozen hold nothing.
        state = {key: value for key, value in state.items() if state[f"{key.rpartition('.')[0]}.step"]}
        weights = {name: whole(param.detach()) for name, param in self.model.named_parameters()}
        return {"weights": weights, "state": state}


DETOURS = (
    *("resume_from_a_file", "resume_from_one_ranks_file", "resume_from_a_folder", "load_its_own_state"),
    *("go_on_with_a_copy", "offload", "look_at_the_averages", "read", "track_norms", "step_in_backward"),
    *("be_refused", "adopt_from_a_twin"),
)


def follow(run, program, rng=None):
    log = []
    try:
        for name, *arguments in program:
            log.append((name, *arguments))
            getattr(run, name)(*arguments)
            while rng and rng.random() < 0.4:
                log.append(rng.choice(DETOURS))
                getattr(run, log[-1])(rng)
    except Exception as error:
        raise AssertionError(f"{run.config}, {run.layout}, {log}") from error
    return log


def assert_detours_change_nothing(rng, config, program, *place):
    follow(plain := Run(config, *place), program)
    streams = rng.random() < 0.25
    config = config | {"options": config["options"] | {"state_device": "cpu" if streams else None}}
    with streaming_in_small_buckets() if streams else contextlib.nullcontext():
        log = follow(winding := Run(config, *place), program, rng)
    try:
        assert_identical(winding.result(), plain.result())
        if not place:  # on several ranks, a guarded step counts only where it was met
            assert winding.optimizer.skipped_steps == plain.optimizer.skipped_steps
    except AssertionError as error:
        raise AssertionError(f"{config}, {plain.layout}, {log}") from error


@contextlib.contextmanager
def quietly():
    """The walk plants NaNs, casts masters away and leaves rules idle, each of which warns."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@quietly()
def walk(seed):
    rng = random.Random(seed)
    config = draw_config(rng, [FP32, BF16, BF16, FP16])
    assert_detours_change_nothing(rng, config, draw_program(rng, config))


_meshes = {}


def mesh_of(count):
    """Returns the mesh of the first ranks, or `None` on the others. All must call it."""
    if count not in _meshes:
        _meshes[count] = DeviceMesh("cpu", list(range(count)))
    return _meshes[count] if dist.get_rank() < count else None


@quietly()
def walk_on_ranks(seed):
    """Runs on four ranks, of which two to four take part."""
    rng = random.Random(seed)
    places = [
        (rng.choice(["replicas", "zero", "shards"]), mesh_of(count)) for count in rng.sample([2, 3, 4], 2)
    ]
    config = draw_config(rng, [FP32, BF16, BF16, FP16])
    program, detours = draw_program(rng, config), random.Random(rng.random())
    if places[0][1]:
        assert_detours_change_nothing(detours, config, program, *places[0])
    config = draw_config(rng, [FP64])
    assert_it_resumes_on_other_ranks(config, draw_program(rng, config), *places)


def assert_it_resumes_on_other_ranks(config, program, first_place, second_place):
    """Sums are added in another order there, so this is in float64, against one process."""
    alone, middle = Run(config), len(program) // 2
    follow(alone, program[:middle])
    with shared_folder() as folder:
        if first_place[1]:
            follow(first := Run(config, *first_place), program[:middle])
            saved = {"optimizer": first.optimizer.state_dict(), "model": first.model.state_dict()}
            dcp.save(saved, checkpoint_id=folder, process_group=first.group)
        dist.barrier()
        if second_place[1]:
            second = Run(config, *second_place)
            second.scheduler = alone.scheduler
            second.settings, second.group_options = dict(alone.settings), dict(alone.group_options)
            for layer in LAYERS:
                second.freeze(layer, not next(alone.model[layer].parameters()).requires_grad)
            finish = second.restart(True)
            dcp.load({"model": second.model.state_dict()}, checkpoint_id=folder, no_dist=True)
            load_checkpoint(second.optimizer, Path(folder))
            finish()
            log = follow(second, program[middle:])
            follow(alone, program[middle:])
            problem = f"{config}, {first_place[0]} to {second.layout}, {program[:middle]}, {log}"
            torch.testing.assert_close(
                second.result(), alone.result(), rtol=1e-6, atol=1e-7, msg=lambda text: f"{text}\n{problem}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--ranks", action="store_true")
    arguments, pool, failed = parser.parse_args(), Ranks(4), []
    torch.set_num_threads(1)
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            pool.run(walk_on_ranks, seed=seed) if arguments.ranks else walk(seed)
        except AssertionError:
            print(f"Seed {seed} failed:\n{traceback.format_exc()}", flush=True)
            failed.append(seed)
    pool.stop()
    print(f"{arguments.seeds - len(failed)} of {arguments.seeds} seeds passed. Failed: {failed}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    from tests.fuzz.walk import main  # under the name by which the ranks import it

    main()
