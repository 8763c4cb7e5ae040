"""This reads our options from what a `Trainer`'s user writes: `optim_args`, and the name in `optim`."""

import re
from collections.abc import Mapping
from typing import Any

from ..algorithms.selection import BY_NAME, other_algorithm
from ..common import parse
from .veomni import _check_keywords, read_optimizer_type

Options = dict[str, Any]

_THE_TRAINERS = {
    **dict.fromkeys(("lr", "learning_rate"), "learning_rate"),
    **dict.fromkeys(("betas", "adam_beta1", "adam_beta2"), "adam_beta1 and adam_beta2"),
    **dict.fromkeys(("eps", "adam_epsilon"), "adam_epsilon"),
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_OF_MUON = ("muon_momentum", "ns_steps", "matched_adamw_rms")  # which VeOmni passes for any optimizer
_OPTIM = re.compile(
    r"(?P<paged>paged_)?(?P<rule>adamw|lion|ademamix)(_torch|_bnb|_apex)?"
    r"(_fused|_npu_fused|_xla|_(?P<bits>8|32)bit)?"
)
_STATE_DTYPES = {"8": "int8", "32": "float32"}


def type_of(options: Mapping[str, Any]) -> str:
    """Returns the `optimizer_type` that `build_optimizer` will read from these options."""
    read = parse.optional(read_optimizer_type)
    return str(read("optimizer_type", options.get("optimizer_type")) or "adamw")


def with_optim_args(options: Mapping[str, Any], optim_args: Any) -> Options:
    """Returns the options and those of `optim_args`, which is text or a mapping, and checks their names."""
    found = dict(options)
    written = optim_args.items() if isinstance(optim_args, Mapping) else _pairs(optim_args or "")
    for key, value in written:
        if str(found.setdefault(key, value)).lower() != str(value).lower():
            raise ValueError(
                f"{key}={value} in optim_args contradicts {key}={found[key]!r}. Remove one of them."
            )
    _check_names(found, given=options)
    type_of(found)
    return found


def idle_option(options: Mapping[str, Any]) -> str | None:
    """Says which of Muon's options has no effect, if `build_optimizer` would not."""
    idle = [key for key in _OF_MUON if not parse.is_none(options.get(key))]
    if idle and type_of(options) != "muon":
        return (
            f"{idle[0]} is an option of Muon, but this run trains with {type_of(options)}. Set "
            "optimizer_type=muon."
        )
    return None


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = []
    for item in filter(str.strip, re.split(r",(?![^(\[]*[)\]])", text)):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals:
            raise ValueError(f"optim_args must be written as key=value,key=value, but has {item!r}.")
        has_several = key.startswith("no_decay") and "," in value
        if has_several or key in ("rules", "param_groups", "lr_scaling_plan"):
            raise ValueError(
                f"{key} is a list, which an optim_args string cannot hold. Add use_in_trainer(trainer, "
                f"{key}=...) to the script. Under axolotl, write optim_args as a mapping."
            )
        pairs.append((key, value))
    return pairs


def _check_names(options: Options, given: Mapping[str, Any]) -> None:
    for key in options:
        if key in _THE_TRAINERS:
            raise ValueError(f"{key} comes from the Trainer. Set {_THE_TRAINERS[key]} in TrainingArguments.")
        try:
            _check_keywords([] if key == "keep_options" else [key])
        except TypeError as error:
            if key in given:
                raise
            raise ValueError(f"optim_args: {error}") from None
    if parse.optional(parse.flag)("use_distributed_optimizer", options.get("use_distributed_optimizer")):
        raise ValueError(
            "use_distributed_optimizer shards the state, but Trainer saves only rank 0's shard. Turn it off, "
            "or use FSDP2."
        )


class OptimName:
    """This is what the name in `TrainingArguments.optim` asks for, such as `paged_adamw_8bit`."""

    def __init__(self, args: Any):
        self.name = str(getattr(args.optim, "value", args.optim))
        match = _OPTIM.fullmatch(self.name)
        self._parts = match.groupdict() if match else {}

    @property
    def is_paged(self) -> bool:
        return bool(self._parts.get("paged"))

    def options(self) -> Options:
        """Returns the options that give the state as many bits as the name says."""
        bits = self._parts.get("bits")
        return {"state_dtype": _STATE_DTYPES[bits]} if bits else {}

    def contradiction(self, optimizer_type: str) -> str | None:
        """Says why the name cannot keep its meaning. AdamW's names, as the defaults, go with any type."""
        if self._parts.get("rule") in ("adamw", optimizer_type):
            return None
        return (
            f"optim={self.name!r} asks for a different optimizer from optimizer_type={optimizer_type!r}, "
            "which fused_optim builds. Choose with optimizer_type, and set optim to adamw_torch or "
            "adamw_8bit."
        )


def rates_of(args: Any, options: Options) -> Options:
    """Returns the `TrainingArguments`' numbers, under `build_optimizer`'s names."""
    rates: Options = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    rates.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
    rule = type_of(options)
    if rule == "muon":
        rule = other_algorithm(options).NAME.lower()
    if rule not in ("adam", "adamw"):  # Adam's defaults do not suit another rule
        defaults, own = type(args), BY_NAME[rule].own_defaults()["betas"]
        usual = defaults.adam_beta1, defaults.adam_beta2
        rates["betas"] = tuple(
            its if given == adams else given for given, adams, its in zip(rates["betas"], usual, own)
        )
        if rates["eps"] == defaults.adam_epsilon:
            rates["eps"] = None
    return rates
