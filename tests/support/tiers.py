"""Chooses the cases that plain `pytest` runs, and those that CI runs on one commit."""

import collections
import functools
import math
import random
import re
import subprocess

_HEAVY_IMPORT = re.compile(
    r"^(import|from) (transformers|accelerate|peft|lightning|tests\.support\.hugging_face)\b", re.M
)
_MANY_CASES = 12  # from which the quick tier takes only part of a cross product
_FEW_CASES = 2  # up to which CI takes every case of a slow test
# Each case runs at least once in this many consecutive commits.
SAMPLED_TIERS = {"interpreter": 4, "ranks": 6}
THOROUGH_PERIOD = 16


@functools.cache
def imports_a_trainer(path):
    """Returns whether collecting a test file would import a library that takes seconds."""
    return bool(_HEAVY_IMPORT.search(path.read_text(encoding="utf-8")))


def turn_of(root):
    """Returns a number that grows by one with each commit or merge, or 0 outside a checkout."""

    def git(*arguments):
        return subprocess.run(
            ["git", *arguments], cwd=root, capture_output=True, text=True, check=True
        ).stdout

    try:
        if git("rev-parse", "--is-shallow-repository").strip() == "true":  # it has no history to count
            return int(git("rev-parse", "HEAD")[:6], 16)
        return int(git("rev-list", "--count", "--first-parent", "HEAD"))
    except (OSError, subprocess.CalledProcessError):
        return 0


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _by_test(items):
    """Returns each test's cases, in an order that is fixed but mixes the parameters' values."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    return [random.Random(name).sample(some, len(some)) for name, some in cases.items()]


def surplus_of_cross_products(items):
    """Returns the cases that remain once each value of each of a test's parameters has had a case."""
    surplus = []
    for cases in _by_test(items):
        if len(cases) < _MANY_CASES:
            continue
        unseen = {
            case: {(name, repr(value)) for name, value in parameters_of(case).items()} for case in cases
        }
        while any(unseen.values()):
            taken = unseen.pop(max(unseen, key=lambda case: len(unseen[case])))
            for values in unseen.values():
                values.difference_update(taken)
        surplus += unseen
    return surplus


def resting(cases, turn, period):
    """Returns the cases that this turn leaves out. No case is left out of `period` consecutive turns."""
    taken = math.ceil(len(cases) / period)
    return [case for index, case in enumerate(cases) if (index - turn * taken) % len(cases) >= taken]


def left_out_of_the_sample(items, turn, tiers):
    """Returns the cases of the slow `tiers`, and the thorough ones, that wait for another turn."""
    thorough = [item for item in items if item.get_closest_marker("thorough")]
    left_out = resting(thorough, turn, THOROUGH_PERIOD)
    others = [item for item in items if item not in thorough]
    for tier, period in tiers.items():
        for cases in _by_test(item for item in others if item.get_closest_marker(tier)):
            if len(cases) > _FEW_CASES:
                left_out += resting(cases, turn, period)
        others = [item for item in others if not item.get_closest_marker(tier)]
    return left_out
