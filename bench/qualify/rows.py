"""The report's rows: one for each thing that a case is compared with."""

import importlib.util
import math
import time

from bench.qualify import timing
from bench.qualify.worker import Failure


def verdict(row):
    if row["target"] is None:
        return None
    if row["ratio"] is None:
        return "unmeasured"
    return "met" if row["ratio"] >= row["target"] else "missed"


def _row(case, against, target, own=None, theirs=None, note=""):
    times = {"ours_ms": own and 1e3 * own, "theirs_ms": theirs and 1e3 * theirs}
    ratio = theirs and theirs / own
    return {"case": case.name, "against": against, **times, "ratio": ratio, "target": target, "note": note}


def _against(rival, case, device, worker):
    if rival.package and not importlib.util.find_spec(rival.package):
        return _row(case, rival.name, rival.at_least, note="not installed")
    try:
        return _row(case, rival.name, rival.at_least, *worker.call(timing.times_of, case, rival, device))
    except Failure as failure:
        return _row(case, rival.name, rival.at_least, note=f"failed: {failure}"[:200])


def measure(cases, device, bandwidth, deadline, worker):
    """Those with a target come first, and only the others give way to the deadline.

    Our own step runs alone first, so that its failure ends the run and is never taken for a rival's.
    """
    for case in cases:
        (own,) = worker.call(timing.times_of, case, None, device)
        if case.bytes_each:
            floor = case.bytes_each * sum(map(math.prod, case.shapes)) / bandwidth
            yield _row(case, "copy bandwidth", case.of_bandwidth, own, floor)
    pairs = [(case, rival) for case in cases for rival in case.rivals]
    for case, rival in sorted(pairs, key=lambda pair: (pair[1].at_least is None, bool(pair[1].package))):
        if rival.at_least is None and time.monotonic() > deadline:
            yield _row(case, rival.name, None, note="out of time")
        else:
            yield _against(rival, case, device, worker)
