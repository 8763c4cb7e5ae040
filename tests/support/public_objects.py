"""One of each public object, and a use of each whose result shows whether it is whole.

`fixtures/pickles_6b9f649.pt` holds that release's pickles of `make()`, and what `USES` gave there.
"""

import torch
from torch import nn

import fused_optim as fo


def network(width=8, dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Embedding(6, width), nn.Linear(width, width), nn.Linear(width, 6, bias=False)
    return nn.Sequential(*layers).to(dtype)


def loss_of(model, tokens=(0, 3, 5)):
    return model(torch.tensor(tokens)).float().square().mean()


def train(model, optimizer, scheduler=None):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()
    if scheduler:
        scheduler.step()
    return [dict(model.state_dict()), [float(group["lr"]) for group in optimizer.param_groups]]


def trained(model, *others):
    train(model, *others)
    return model, *others


def config():
    mup = fo.MuP(base_model=network(4))
    return fo.OptimizerConfig(optimizer="muon", total_training_steps=9, lr_warmup_steps=3, mup=mup)


def make():
    found = {name: getattr(fo, name) for name in fo.__all__}
    model = network(dtype=torch.bfloat16)
    narrow = {"master_weights": "remainder", "state_dtype": torch.int8, "max_grad_norm": 0.1}
    found["an AdamW"] = trained(model, fo.AdamW(model.parameters(), amsgrad=True, **narrow))
    model = network()
    found["a Muon"] = trained(model, fo.Muon(model, ns_steps=3, replicas={"bias": 1, model[0].weight: 1}))
    model = network()
    children = {"a": fo.Muon([model[1].weight]), "b": fo.AdamW([model[0].weight, model[2].weight])}
    found["a MultiOptimizer"] = trained(model, fo.MultiOptimizer(model, children))
    optimizer = config().build_optimizer(model := network())
    found["a scheduler"] = trained(model, optimizer, config().build_scheduler(optimizer))
    found["a config"], found["a MuP"] = config(), fo.MuP(width=8, base_width=2)
    found["a loss scaler"] = fo.DynamicLossScaler(2.0**7, growth_interval=1)
    found["a tied model"] = model = network()
    model[2].weight = model[0].weight
    fo.MuP().scale_tied_logits(model)
    found["a method"] = method = fo.ParametrizationMethod.SPECTRAL_MUP
    model = network()
    found["nanotron's groups"] = (
        model,
        fo.get_custom_lr_for_named_parameters(method, 0.1, model.named_parameters(), model),
    )
    found["a coordinate check"] = fo.coordinate_check(
        lambda width: (model := network(width), fo.AdamW(model.parameters())), loss_of, [[1]] * 5, (4, 8)
    )
    return found


def _scaled_step(scaler):
    optimizer = fo.AdamW((model := network()).parameters())
    scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler.state_dict()


def _carry_on(saved):
    return [train(*saved), saved[1].grad_norm]


USES = {
    **dict.fromkeys(("an AdamW", "a Muon", "a MultiOptimizer", "a scheduler"), _carry_on),
    "a config": lambda saved: train(model := network(), saved.build_optimizer(model)),
    "a MuP": lambda saved: train(model := network(), fo.build_optimizer(model, mup=saved)),
    "a loss scaler": _scaled_step,
    "a tied model": lambda saved: loss_of(saved).detach(),
    "a method": lambda saved: saved is fo.ParametrizationMethod.SPECTRAL_MUP,
    "nanotron's groups": lambda saved: train(saved[0], fo.Muon(saved[1])),
    "a coordinate check": lambda saved: [saved.spread, saved.changes],
}
