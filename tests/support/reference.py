"""The update rules in float64, from their definitions. Nothing here comes from the package."""

import math

import torch

JORDAN = (3.4445, -4.7750, 2.0315)
POLAR_EXPRESS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
] + [(1.875, -1.25, 0.375)] * 20
DEGREE_9 = [
    (14.42498, -132.0339, 418.8313, -515.3876, 215.0192),
    (6.668484, -15.52774, 12.63268, -3.994021, 0.4284265),
    (4.224816, -8.647057, 7.524504, -2.680527, 0.3309248),
]
SCHEDULES = {  # Muon's options, and the steps that they mean
    "default": ({}, [JORDAN] * 5),
    "polar_express": ({"ns_coefficients": "polar_express"}, POLAR_EXPRESS[:5]),
    "degree9": ({"ns_coefficients": "degree9", "ns_steps": 3}, DEGREE_9),
}

# Newton-Schulz multiplies rounding errors by up to a⁵, about 500, where a singular value is small.
# These bound the relative error on small Gaussian matrices, by the operands' dtype.
NS_ERROR = {torch.float64: 1e-11, torch.float32: 2e-4, torch.float16: 0.03}


def exact(tensor):
    """A float64 copy on the CPU, with complex numbers as pairs."""
    tensor = tensor.detach().cpu().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to(torch.float64, copy=True)


def clip_factor(grads, max_norm):
    if max_norm is None:
        return 1.0
    norm = math.sqrt(sum(exact(grad).square().sum().item() for grad in grads if grad is not None))
    return min(1.0, max_norm / (norm + 1e-6))


def adamw(param, grad, state, *, lr, betas, eps, weight_decay, amsgrad=False, maximize=False):
    """Returns the new parameter and state."""
    grad, step = -grad if maximize else grad, state["step"] + 1
    new = {
        "step": step,
        "exp_avg": betas[0] * state["exp_avg"] + (1 - betas[0]) * grad,
        "exp_avg_sq": betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * grad**2,
    }
    second = new["exp_avg_sq"]
    if amsgrad:
        second = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], second)
    update = new["exp_avg"] / (1 - betas[0] ** step) / ((second / (1 - betas[1] ** step)).sqrt() + eps)
    return param * (1 - lr * weight_decay) - lr * update, new


def newton_schulz(matrix, steps=(JORDAN,) * 5, eps=1e-7):
    x = matrix.double() / max(matrix.double().norm().item(), eps)
    if steps and len(steps[0]) == 5:
        x = x / max((x @ x.T).norm().sqrt().item(), 0.01)
    for a, *others in steps:
        gram = x @ x.T
        x = a * x + sum(c * gram.matrix_power(power) for power, c in enumerate(others, 1)) @ x
    return x


def muon_scale(name, fan_out, fan_in, rms=0.2):
    return {
        None: math.sqrt(max(1, fan_out / fan_in)),
        "original": math.sqrt(max(1, fan_out / fan_in)),
        "match_rms_adamw": rms * math.sqrt(max(fan_out, fan_in)),
        "spectral_unclamped": math.sqrt(fan_out / fan_in),
    }[name]


def matrix_indices(shape, batch_dims=None, transposed=False, split=None, interleaved=False, per_head=None):
    """Yields each (out, in) matrix of a weight, as positions in the flattened weight."""
    batch_dims = (len(shape) == 3) if batch_dims is None else batch_dims
    for item in torch.arange(math.prod(shape)).view(-1, *shape[batch_dims:]):
        matrix = (item.transpose(0, 1) if transposed else item).flatten(1)
        sizes = split or 1
        if per_head:
            head = [per_head] if isinstance(per_head, int) else list(per_head)
            sizes = head * (len(matrix) // sum(head))
        if isinstance(sizes, int):
            sizes = [1 if interleaved else len(matrix) // sizes] * sizes
        pattern = [part for part, size in enumerate(sizes) for _ in range(size)]
        part_of_row = torch.tensor(pattern * (len(matrix) // len(pattern)))
        for part in range(len(sizes)):
            yield matrix[part_of_row == part]


def muon_update(direction, *, steps=(JORDAN,) * 5, eps=1e-7, adjust_lr_fn=None, rms=0.2, **view):
    """s·O for every matrix of a weight."""
    update = torch.full((direction.numel(),), math.nan, dtype=torch.float64)
    for indices in matrix_indices(direction.shape, **view):
        orthogonal = newton_schulz(direction.flatten()[indices], steps, eps)
        update[indices] = muon_scale(adjust_lr_fn, *indices.shape, rms) * orthogonal
    return update.view(direction.shape)


def relative_error(actual, expected):
    return ((exact(actual) - exact(expected)).norm() / exact(expected).norm()).item()
