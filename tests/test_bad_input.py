"""Each error names the parameter and the cause, and comes before anything is changed."""

import math
import re
import tracemalloc

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from fused_optim import AdamW, Muon
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, snapshot

SHARED_OPTIONS = [
    ("lr", -1.0),
    ("lr", math.nan),
    ("lr", math.inf),
    ("lr", "1e-3"),
    ("lr", None),
    ("lr", torch.tensor(-1.0)),
    ("lr", torch.ones(2)),
    ("weight_decay", -0.1),
    ("eps", -1e-8),
    ("maximize", "no"),
    ("max_grad_norm", 0),
    ("skip_nonfinite", "yes"),
    ("backend", "cuda"),
]
ADAMW_OPTIONS = [
    ("betas", (0.9, 1.0)),
    ("betas", [-0.1, 0.9]),
    ("betas", 0.9),
    ("betas", (0.9, torch.tensor(1.5))),
    ("amsgrad", None),
    ("differentiable", True),
]
MUON_OPTIONS = [
    ("momentum", 9.5),
    ("nesterov", "False"),
    ("ns_steps", 2.5),
    ("ns_steps", 100),
    ("ns_coefficients", (1.0, 2.0)),
    ("ns_coefficients", (1.0, 2.0, math.nan)),
    ("ns_coefficients", [(1.0, 2.0, 3.0)] * 2),
    ("ns_coefficients", "polar"),
    ("ns_dtype", torch.int8),
    ("adjust_lr_fn", "match_rms_adam"),
    ("matched_adamw_rms", 0),
    ("adamw_betas", (0.9, 2)),
    ("adamw_eps", -1),
    ("max_workspace_bytes", -1),
]
BAD_OPTIONS = [
    *[(AdamW, *option) for option in SHARED_OPTIONS + ADAMW_OPTIONS],
    *[(Muon, *option) for option in SHARED_OPTIONS + MUON_OPTIONS],
]
BAD_VIEWS = [("split", 3), ("split", (4, 2)), ("split", (8, 0)), ("batch_dims", 1), ("interleaved", True)]


def assert_step_refused(optimizer, error, message):
    before = snapshot(optimizer)
    for _ in range(2):  # a refusal must not count as having checked
        with pytest.raises(error, match=message):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("kind", "option", "value"), BAD_OPTIONS)
def test_a_bad_argument_is_refused(kind, option, value):
    with pytest.raises(ValueError, match=option):
        kind([CPU.param(4, 4)], **{option: value})


@pytest.mark.parametrize(("kind", "option", "value"), [*BAD_OPTIONS, *[(Muon, *view) for view in BAD_VIEWS]])
def test_a_bad_option_in_a_group_is_refused_when_added_or_set_later(kind, option, value):
    optimizer = mixed_optimizer(kind, CPU)
    optimizer.step()
    with pytest.raises(ValueError, match=f"extra.*{option}"):
        optimizer.add_param_group({"params": [("extra", CPU.param(8, 4))], option: value})
    assert len(optimizer.param_groups) == 2

    optimizer.param_groups[0][option] = value
    assert_step_refused(optimizer, ValueError, f"wide.*{option}")


def test_an_option_that_changes_in_place_is_checked_again():
    optimizer = mixed_optimizer(AdamW, CPU)
    betas = optimizer.param_groups[1]["betas"] = [0.9, 0.99]
    optimizer.step()
    betas[1] = 99
    assert_step_refused(optimizer, ValueError, r"long.*betas\[1\] must be at least 0 and below 1, but is 99")


def test_a_bad_limit_set_later_is_refused(kind):
    optimizer = mixed_optimizer(kind, CPU, max_grad_norm=1)
    optimizer.max_grad_norm = -1
    assert_step_refused(optimizer, ValueError, "max_grad_norm")


def test_a_misspelling_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"Did you mean 'match_rms_adamw'\?"):
        Muon([CPU.param(4, 4)], adjust_lr_fn="match_rms_adam")


def test_contradictory_scales_are_refused():
    with pytest.raises(ValueError, match="matched_adamw_rms contradicts adjust_lr_fn='original'"):
        Muon([CPU.param(4, 4)], adjust_lr_fn="original", matched_adamw_rms=0.2)


@pytest.mark.parametrize("param", [torch.zeros(4), torch.zeros(()), torch.zeros(4, 4, dtype=torch.complex64)])
def test_muon_names_both_ways_out_for_a_parameter_that_is_no_real_matrix(param):
    with pytest.raises(ValueError, match=r"bias: .*use_muon=False.*Muon\(model\)"):
        Muon([("bias", nn.Parameter(param))])


def test_a_group_cannot_change_its_rule():
    optimizer = mixed_optimizer(Muon, CPU)
    optimizer.step()
    optimizer.param_groups[0]["use_muon"] = False
    assert_step_refused(optimizer, ValueError, "use_muon=False must be set before")


@pytest.mark.filterwarnings("error")
def test_a_parameter_listed_twice_is_refused(kind):
    param = CPU.param(4, 4)
    with pytest.raises(ValueError, match="head: the same parameter is already listed as embedding"):
        kind([("embedding", param), ("head", param)])
    with pytest.raises(ValueError, match=re.escape("param_groups[1]['params'][0]: the same parameter")):
        kind([{"params": [param]}, {"params": [param]}])
    optimizer = kind([param])
    with pytest.raises(ValueError, match="already listed"):
        optimizer.add_param_group({"params": param})
    optimizer.step()
    optimizer.param_groups[0]["params"].append(param)
    assert_step_refused(optimizer, ValueError, "already listed")


def first_moment(optimizer, param):
    return next(value for key, value in optimizer.state[param].items() if key != "step")


def sparse_gradient(optimizer, param):
    param.grad = param.grad.to_sparse()


def resized_parameter(optimizer, param):
    param.grad, param.data = None, param.new_zeros(9, 20)
    param.grad = torch.ones_like(param)


def gradient_of_the_old_size(optimizer, param):
    param.data = param.new_zeros(9, 20)


def small_state(optimizer, param):
    first_moment(optimizer, param).data = param.new_zeros(4, 4)


def float16_state(optimizer, param):
    moment = first_moment(optimizer, param)
    moment.data = moment.half()


def integer_state(optimizer, param):
    moment = first_moment(optimizer, param)
    moment.data = moment.int()


def state_elsewhere(optimizer, param):
    optimizer.state[param] = {
        k: v if k == "step" else v.to("meta") for k, v in optimizer.state[param].items()
    }


def missing_moment(optimizer, param):
    optimizer.state[param] = {"step": optimizer.state[param]["step"]}


def negative_step(optimizer, param):
    optimizer.state[param]["step"] = torch.tensor(-1.0)


def expanded_parameter(optimizer, param):
    param.data = param.data[:1].expand(8, 20)


def sliding_windows(optimizer, param):
    param.data = param.data.as_strided((8, 20), (19, 1))


def inside_another_parameter(optimizer, param):
    param.data = params_of(optimizer)[0].data[5:165].view(8, 20)


def state_inside_its_parameter(optimizer, param):
    first_moment(optimizer, param).data = param.data


def freed_parameter(optimizer, param):
    param.untyped_storage().resize_(0)


def shrunken_gradient(optimizer, param):
    param.grad.untyped_storage().resize_(8)


def shrunken_state(optimizer, param):
    first_moment(optimizer, param).untyped_storage().resize_(8)


def wrapped_gradient(optimizer, param):
    param.grad = TwoTensor(param.grad, param.grad.clone())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (sparse_gradient, "wide: the gradient is sparse"),
        (resized_parameter, r"wide: \w+ has shape \(8, 20\), but the parameter has \(9, 20\)"),
        (gradient_of_the_old_size, r"wide: the gradient has shape \(8, 20\).*\(9, 20\)"),
        (small_state, r"wide: \w+ has shape \(4, 4\), but the parameter has \(8, 20\)"),
        (float16_state, r"wide: \w+ is torch.float16"),
        (integer_state, r"wide: \w+ has dtype torch.int32"),
        (state_elsewhere, r"wide: \w+ is on the meta device"),
        (missing_moment, r"wide: state has \['step'\]"),
        (negative_step, "wide: step must be"),
        (expanded_parameter, "wide overlaps itself"),
        (sliding_windows, "wide overlaps itself"),
        (inside_another_parameter, "wide shares memory with long"),
        (state_inside_its_parameter, r"\w+ of wide shares memory with wide"),
        (freed_parameter, "wide: the parameter reaches past the end of its storage"),
        (shrunken_gradient, "wide: the gradient reaches past the end of its storage"),
        (shrunken_state, r"wide: \w+ reaches past the end of its storage"),
        (wrapped_gradient, "wide: the gradient is a TwoTensor"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(kind, damage, message):
    optimizer = mixed_optimizer(kind, CPU)
    damaged = params_of(optimizer)[0]
    optimizer.param_groups.reverse()  # so that a late check would have let the other group change
    optimizer.step()
    damage(optimizer, damaged)
    others = params_of(optimizer)[:2]
    before = [tensor.clone() for param in others for tensor in (param, *optimizer.state[param].values())]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
    assert_identical(
        [tensor for param in others for tensor in (param, *optimizer.state[param].values())], before
    )


def test_a_sparse_gradient_is_refused_on_the_first_step(kind):
    embedding = nn.Embedding(4, 4, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    assert_step_refused(kind(embedding.named_parameters()), RuntimeError, "weight: the gradient is sparse")


def test_amsgrad_cannot_be_turned_on_midway():
    optimizer = mixed_optimizer(AdamW, CPU)
    optimizer.step()
    optimizer.param_groups[1]["amsgrad"] = True
    assert_step_refused(optimizer, RuntimeError, "long: .* need max_exp_avg_sq")


@pytest.mark.parametrize("with_gradients", [False, True])
def test_meta_parameters_can_be_listed_but_not_stepped(kind, with_gradients):
    with torch.device("meta"):
        model = mlp()
        optimizer = model_optimizer(kind, model)
        if with_gradients:
            model(torch.ones(8)).sum().backward()
    assert len(optimizer.state_dict()["state"]) == 6
    with pytest.raises(RuntimeError, match=r"0\.weight: the parameter is on the meta device"):
        optimizer.step()


def test_an_unsupported_dtype_is_refused():
    param = nn.Parameter(torch.zeros(4).to(torch.float8_e4m3fn))
    param.grad = param.detach().clone()
    with pytest.raises(RuntimeError, match=r"w: the parameter has dtype torch\.float8_e4m3fn"):
        AdamW([("w", param)]).step()


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_huge_split_is_refused_before_anything_is_allocated(interleaved):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="split"):
            Muon([{"params": [nn.Parameter(torch.ones(4, 4))], "split": 10**9, "interleaved": interleaved}])
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
