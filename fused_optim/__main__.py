"""The command line: `python -m fused_optim` with `demo`, `check` or `run`."""

import argparse
from pathlib import Path

from .check import run_check
from .demo import run_demo
from .demo.faults import FEWEST_STEPS, run_faults
from .integrations import launcher
from .integrations._trainer_options import with_optim_args


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, but is {text!r}")
    return int(text)


def _add_run(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> argparse.ArgumentParser:
    summary = "run an unchanged script with our optimizer in every transformers.Trainer that it makes"
    run = commands.add_parser("run", help=summary, description=summary)
    option_help = "an option of use_in_trainer, such as optimizer_type=muon. optim_args is read too."
    run.add_argument("-o", "--option", action="append", default=[], metavar="KEY=VALUE", help=option_help)
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m")
    run.add_argument("script", metavar="SCRIPT")
    rest = run.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own")
    rest.required = False  # or an error would ask for them
    return run


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    try:
        options = with_optim_args({}, ",".join(arguments.option))
        launcher.check_target(arguments.script, is_module=arguments.is_module)
    except ValueError as error:
        parser.error(str(error))
    launcher.run(arguments.script, arguments.arguments, options, is_module=arguments.is_module)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_optim")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small GPT with AdamW, Muon and torch's fused AdamW")
    demo.add_argument("--steps", type=_step_count, default=300, help="for each optimizer (default: 300)")
    plot_help = "train with Muon alone, through a planted spike and NaN, and plot each layer's norms"
    demo.add_argument("--plot", type=Path, metavar="FILE", help=plot_help)
    commands.add_parser("check", help="check each kernel against float64 on this machine's devices")
    run = _add_run(commands)
    arguments = parser.parse_args()
    if arguments.command == "run":
        _run(run, arguments)
    elif arguments.command == "demo" and arguments.plot:
        if arguments.steps < FEWEST_STEPS:
            demo.error(f"--plot needs at least {FEWEST_STEPS} steps")
        run_faults(arguments.steps, arguments.plot)
    elif arguments.command == "demo":
        run_demo(arguments.steps)
    elif not run_check():
        raise SystemExit(1)


if __name__ == "__main__":
    main()
