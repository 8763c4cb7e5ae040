"""The command line: `python -m fused_optim demo`, and `python -m fused_optim check`."""

import argparse
from pathlib import Path

from .check import run_check
from .demo import run_demo
from .demo.faults import FEWEST_STEPS, run_faults


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, but is {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_optim")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small GPT with AdamW, Muon and torch's fused AdamW")
    demo.add_argument("--steps", type=_step_count, default=300, help="for each optimizer (default: 300)")
    plot_help = "train with Muon alone, through a planted spike and NaN, and plot each layer's norms"
    demo.add_argument("--plot", type=Path, metavar="FILE", help=plot_help)
    commands.add_parser("check", help="check each kernel against float64 on this machine's devices")
    arguments = parser.parse_args()
    if arguments.command == "demo" and arguments.plot:
        if arguments.steps < FEWEST_STEPS:
            demo.error(f"--plot needs at least {FEWEST_STEPS} steps")
        run_faults(arguments.steps, arguments.plot)
    elif arguments.command == "demo":
        run_demo(arguments.steps)
    elif not run_check():
        raise SystemExit(1)


if __name__ == "__main__":
    main()
