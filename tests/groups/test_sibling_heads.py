"""Networks that run side by side each end in a head, and those that feed another do not."""

from itertools import pairwise

import pytest
from torch import nn

from fused_optim import Muon, MuP
from tests.support.models import by_name


def net(*sizes):
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def parts(**modules):
    return nn.ModuleDict(modules)


CASES = {
    "actor first": (lambda: parts(actor=net(8, 32, 32, 4), critic=net(8, 32, 32, 1)), "actor.4 critic.4"),
    "critic first": (lambda: parts(q=net(8, 32, 51), pi=net(8, 32, 4)), "q.2 pi.2"),
    "other names": (lambda: parts(pi=net(8, 32, 4), v=net(8, 32, 1)), "pi.2 v.2"),
    "a critic of actions": (lambda: parts(pi=net(8, 32, 4), q=net(12, 32, 1)), "pi.2 q.2"),
    "as many actions as inputs": (
        lambda: parts(actor=net(8, 32, 8), critic=net(8, 32, 1)),
        "actor.2 critic.2",
    ),
    "other observations": (lambda: parts(actor=net(8, 32, 4), critic=net(20, 32, 1)), "actor.2 critic.2"),
    "a trunk": (lambda: parts(body=net(8, 32, 32), pi=nn.Linear(32, 4), v=nn.Linear(32, 1)), "pi v"),
    "three tasks": (
        lambda: parts(body=net(8, 32), a=net(32, 16, 3), b=net(32, 16, 5), c=net(32, 16, 7)),
        "a.2 b.2 c.2",
    ),
    "many agents": (
        lambda: nn.ModuleList(parts(actor=net(8, 32, 4), critic=net(8, 32, 1)) for _ in range(2)),
        "0.actor.2 0.critic.2 1.actor.2 1.critic.2",
    ),
    "nested": (lambda: nn.Sequential(net(8, 32, 32), net(32, 16, 3)), "1.2"),
    "a trunk with a projection": (
        lambda: parts(
            model=parts(layers=nn.ModuleList([net(8, 8)]), aside=nn.Linear(8, 20)), head=nn.Linear(8, 5)
        ),
        "head",
    ),
    "an autoencoder": (lambda: parts(encoder=net(20, 32, 6), decoder=net(6, 32, 20)), "decoder.2"),
    "joined features": (lambda: parts(a=net(8, 32, 12), b=net(8, 32, 6), both=net(18, 32, 1)), "both.2"),
    "features of the input's size": (lambda: parts(body=net(16, 32, 16), top=net(16, 32, 1)), "top.2"),
}


@pytest.mark.parametrize("case", CASES)
def test_just_the_heads_get_adamw(case):
    build, heads = CASES[case]
    routes = by_name(Muon(build()), "use_muon")
    found = {name for name, is_muon in routes.items() if name.endswith("weight") and not is_muon}
    assert found == {f"{head}.weight" for head in heads.split()}


def test_the_widths_alone_scale_an_actor_and_a_critic_as_the_base_model_does():
    def build(width):
        return parts(actor=net(8, width, width, 4), critic=net(8, width, width, 1))

    by_widths, by_model = (
        by_name(Muon(build(64), mup=mup), "lr")
        for mup in (MuP(width=64, base_width=16), MuP(base_model=build(16)))
    )
    assert by_widths == pytest.approx(by_model)
