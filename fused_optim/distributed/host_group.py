"""Makes a gloo group beside a GPU-only one, so that hosts can agree without waiting for their GPUs."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from fused_optim_kernels.introspection import warn

from ..common import torch_private

_CONNECT_TIMEOUT = timedelta(minutes=2)  # it starts once all ranks have arrived
_POLL_SECONDS = 0.02
_NO_PROBLEM = "none"

_made: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def host_group(group: Any) -> Any:
    """Returns a gloo group of the same ranks, or `None` on every rank if any of them cannot join one.

    The first call is a collective of `group`'s ranks. They meet in its store, so no other rank takes part,
    and torch's list of groups does not change.
    """
    if group not in _made:
        _made[group], problem = _make(group)
        if problem:
            warn(
                "Each step will wait for the GPU, since the ranks could not connect over gloo. Set "
                f"GLOO_SOCKET_IFNAME to the network interface that gloo should use. {problem}"
            )
    return _made[group]


def _make(group: Any) -> tuple[Any, str | None]:
    rank, size, patience = group.rank(), group.size(), torch_private.timeout_of(group)
    timeout = patience + _CONNECT_TIMEOUT
    store = _fresh_folder(_folder("fused_optim", group.get_group_store()), rank, size, timeout)

    def on_all_ranks(name: str, attempt: Callable[[], Any]) -> tuple[Any, str | None]:
        result, ballot = None, _folder(name, store)
        try:
            result = attempt()
        except Exception as error:  # the first is kept, since later ones may only be waits for that rank
            ballot.compare_set("problem", "", f"Rank {dist.get_rank()} got {type(error).__name__}: {error}")
        if ballot.add("votes", 1) == size:
            first = ballot.get("problem").decode() if ballot.check(["problem"]) else _NO_PROBLEM
            ballot.set("verdict", first)
        ballot.wait(["verdict"], timeout)
        verdict = ballot.get("verdict").decode()
        return (result, None) if verdict == _NO_PROBLEM else (None, verdict)

    # A rank that cannot even open a socket would leave the others waiting for its address.
    _, problem = on_all_ranks("alone", lambda: _connect(dist.HashStore(), 0, 1, patience))  # type: ignore[attr-defined]
    if problem:
        return None, problem
    return on_all_ranks("together", lambda: _connect(_folder("gloo", store), rank, size, patience))


def _fresh_folder(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Returns a folder of the store that all the ranks share, and that nobody has used before.

    A store can outlive its group, and torchrun keeps it over a restart. So it may hold old addresses, and
    the traces of a meeting that only some ranks reached. Each other rank therefore draws a ticket with a
    new number, and rank 0 answers every ticket with its new folder until all the ranks are in it.
    """
    if rank != 0:
        answer = f"answer {store.add('tickets', 1)}"
        store.wait([answer], timeout)
        folder = _folder(store.get(answer).decode(), store)
        folder.add("present", 1)
        return folder

    name = f"meeting {store.add('meetings', 1)}"
    folder, answered, deadline = _folder(name, store), 0, time.monotonic() + timeout.total_seconds()
    while (present := 1 + folder.add("present", 0)) < size:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Timed out after {timeout}: only {present} of {size} ranks reached the step. Every rank "
                "must call step()."
            )
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer {ticket}", name)
        answered = drawn
        time.sleep(_POLL_SECONDS)
    return folder


def _folder(name: str, store: Any) -> Any:
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]


def _connect(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo(store, rank, size, _CONNECT_TIMEOUT)
    dist.all_reduce(torch.zeros(1, device="cpu"), group=gloo)  # gloo may connect only at its first use
    torch_private.set_timeout(gloo, timeout)
    return gloo
