"""Other libraries' optimizers, as oracles and baselines. .ci/peers.txt has their versions."""

import typing
from unittest import mock

import pytest
import typing_extensions


def import_peer(module):
    """All that emerging-optimizers needs of Python 3.12 is `typing.override`."""
    with mock.patch.object(typing, "override", typing_extensions.override, create=True):
        return pytest.importorskip(module)


def emerging_optimizers():
    return import_peer("emerging_optimizers.orthogonalized_optimizers")


def emerging(name, params, lr, weight_decay=0.1, **options):
    """With the defaults of our `Muon`, in float32."""
    ours = {"momentum": 0.95, "nesterov": True, "coefficient_type": "simple", "scale_mode": "shape_scaling"}
    kind = getattr(emerging_optimizers(), name)
    return kind(params, lr=lr, weight_decay=weight_decay, fp32_matmul_prec="highest", **ours | options)
