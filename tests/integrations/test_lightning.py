import os
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from fused_optim import OptimizerParamScheduler, build_optimizer
from tests.support.models import Moe, by_name
from tests.support.ranks import Ranks
from tests.support.tensors import assert_identical

pytestmark = [pytest.mark.e2e, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]
types = pytest.mark.parametrize("optimizer_type", ["adamw", "muon"])


class Module(lightning.LightningModule):
    def __init__(self, options):
        """Without `options`, it uses torch's AdamW."""
        super().__init__()
        self.model, self.options = Moe(), options

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0, :-1]), batch[0, 1:])

    def configure_optimizers(self):
        if self.options is None:
            optimizer = torch.optim.AdamW(self.parameters(), 0.01, (0.9, 0.95))
        else:
            optimizer = build_optimizer(self.trainer.model, 0.01, **self.options)
        scheduler = OptimizerParamScheduler(optimizer, 0, 0.01, 0, 2, 8, "cosine", 0.01, 0.01, 8, "constant")
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit(folder, options, resume=None, **arguments):
    """Two epochs, with a checkpoint after each."""
    ranks = arguments.get("devices", 1)
    tokens = torch.randint(11, (4 * ranks, 17), generator=torch.Generator().manual_seed(0))
    own = tokens[dist.get_rank() :: ranks] if ranks > 1 else tokens
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        use_distributed_sampler=False,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)],
        **quiet | arguments,
    )
    module = Module(options)
    trainer.fit(module, torch.utils.data.DataLoader(own), ckpt_path=resume, weights_only=True)
    assert trainer.global_step == 8
    return module.state_dict()


def assert_follows(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def float16():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))]}


def test_clipping_by_lightning_or_by_the_step_follows_torch(tmp_path):
    theirs = fit(tmp_path, None, gradient_clip_val=0.1)
    assert_follows(fit(tmp_path, {}, gradient_clip_val=0.1), theirs)
    assert_follows(fit(tmp_path, {"max_grad_norm": 0.1}), theirs)
    with pytest.raises(AssertionError):
        assert_follows(fit(tmp_path, {}), theirs)


@types
@pytest.mark.parametrize("precision", [lambda: {"precision": "bf16-mixed"}, float16], ids=["bf16", "fp16"])
def test_mixed_precision_clips_the_unscaled_gradients(tmp_path, optimizer_type, precision):
    """The clipped norm is exact, though weights that differ in a bit soon part in 16 bits."""

    def norms(options, **arguments):
        found = []
        with mock.patch.object(
            Module, "on_train_batch_end", lambda self, *_: found.append(self.optimizers().grad_norm)
        ):
            fit(tmp_path, {"optimizer_type": optimizer_type, **options}, **precision(), **arguments)
        return torch.stack(found)

    clipped_before = norms({"max_grad_norm": torch.inf}, gradient_clip_val=0.1)
    torch.testing.assert_close(clipped_before, torch.full((8,), 0.1), rtol=1e-4, atol=0)
    inside, fused = norms({"max_grad_norm": 0.1}), norms({"max_grad_norm": 0.1, "fused_grad_scaler": True})
    assert 0.1 < inside.min() <= inside.max() < 10  # scaled, they would be 64 times as large
    assert_identical(fused, inside)


def resumes(folder, options, **arguments):
    unbroken = fit(folder, options, **arguments)
    assert_identical(fit(folder / "again", options, resume=folder / "epoch=0.ckpt", **arguments), unbroken)
    return unbroken


@types
@pytest.mark.parametrize(("precision", "master_weights"), [("bf16-mixed", None), ("bf16-true", "remainder")])
def test_resuming_gives_the_same_bits(tmp_path, optimizer_type, precision, master_weights):
    options = {"optimizer_type": optimizer_type, "master_weights": master_weights}
    resumes(tmp_path, options, precision=precision, gradient_clip_val=0.1)


def under_ddp(folder):
    def ddp():
        return {
            "strategy": "ddp",
            "devices": 2,
            "plugins": [LightningEnvironment()],
            "gradient_clip_val": 0.1,
        }

    # With LOCAL_RANK set, Lightning joins these processes, and starts none.
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), MASTER_PORT="0"):
        assert_follows(fit(folder / "ours", {}, **ddp()), fit(folder / "theirs", None, **ddp()))
        resumes(folder / "zero", {"use_distributed_optimizer": True}, **ddp())
        return resumes(folder / "muon", {"optimizer_type": "muon"}, **ddp())


def test_ddp_follows_torch_and_resumes(tmp_path):
    ranks = Ranks(2)
    try:
        assert_identical(*ranks.run(under_ddp, folder=tmp_path))
    finally:
        ranks.stop()


class FineTuned(lightning.LightningModule):
    def __init__(self, optimizer_type):
        super().__init__()
        self.backbone, self.head, self.optimizer_type = Moe(), nn.Linear(11, 11), optimizer_type

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.backbone(batch[0, :-1])), batch[0, 1:])

    def configure_optimizers(self):
        return build_optimizer(self, 0.01, optimizer_type=self.optimizer_type)


@types
def test_a_backbone_that_a_callback_adds_is_routed_trained_and_resumed(optimizer_type, tmp_path):
    def fine_tune(resume=None, unfreezes=False):
        module = FineTuned(optimizer_type)
        if unfreezes:  # the callback forgets to
            module.on_train_start = module.backbone.requires_grad_
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, enable_version_counter=False)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=4, callbacks=[BackboneFinetuning(1), saving], **quiet
        )
        tokens = torch.randint(11, (2, 17), generator=torch.Generator().manual_seed(0))
        trainer.fit(module, torch.utils.data.DataLoader(tokens), ckpt_path=resume, weights_only=True)
        return module, trainer.optimizers[0]

    module, optimizer = fine_tune()
    lrs = by_name(optimizer, "lr")
    assert {lr for name, lr in lrs.items() if "backbone" in name} == {0.004}  # a tenth, doubled twice
    assert not any(map(torch.equal, module.backbone.parameters(), Moe().parameters()))
    if optimizer_type == "muon":
        routes = by_name(optimizer, "use_muon")
        assert (routes["backbone.layers.0.mix.weight"], routes["backbone.embed.weight"]) == (True, False)
    for epoch in (0, 2):
        resumed, _ = fine_tune(tmp_path / f"epoch={epoch}.ckpt", unfreezes=epoch > 0)
        assert_identical(resumed.state_dict(), module.state_dict())
    with pytest.warns(UserWarning, match=r"backbone.* are frozen now"):
        fine_tune(tmp_path / "epoch=2.ckpt")
