import math
from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from fused_optim.distributed.matrices.balance import Cost, choose_owners

COSTS = st.lists(st.integers(1, 12).map(lambda side: Cost(side**3, side**2, 4 * side**2)), max_size=30)


def busiest(costs, turns):
    loads = defaultdict(Counter)
    for cost, turn in zip(costs, turns):
        loads[turn.round][turn.owner] += cost.flops
    return sum(max(load.values()) for load in loads.values())


@given(COSTS.filter(bool), st.integers(1, 9))
def test_one_round_is_within_a_matrix_of_an_even_share(costs, ranks):
    pool = tuple(range(ranks))
    turns = choose_owners({pool: costs}, math.inf)[pool]
    flops = [cost.flops for cost in costs]
    assert busiest(costs, turns) <= sum(flops) / ranks + max(flops) * (1 - 1 / ranks) + 1e-9  # Graham's bound


@given(COSTS, st.lists(COSTS, min_size=3, max_size=3), st.sampled_from([0, 200, math.inf]))
def test_ranks_that_see_different_pools_agree_and_no_round_is_too_large(dense, experts, round_bytes):
    everyone, families = tuple(range(6)), [(0, 3), (1, 4), (2, 5)]
    pools = {everyone: dense, **dict(zip(families, experts))}
    together, sizes = choose_owners(pools, round_bytes), Counter()
    for family in families:
        alone = choose_owners({family: pools[family], everyone: dense}, round_bytes)
        assert alone == {pool: together[pool] for pool in alone}
    for pool, turns in together.items():
        for cost, turn in zip(pools[pool], turns):
            assert turn.owner in pool
            sizes[turn] += cost.message_bytes
    limit = max([round_bytes, *(cost.workspace_bytes for costs in pools.values() for cost in costs)])
    assert all(size <= limit for size in sizes.values())


def test_the_owner_of_a_large_dense_matrix_is_spared_the_experts():
    dense, experts = [Cost(10, 1, 1)], [Cost(1, 1, 1)] * 10
    turns = choose_owners({(0, 1, 2, 3): dense, (0, 2): experts}, math.inf)
    assert busiest(dense + experts, turns[0, 1, 2, 3] + turns[0, 2]) == 10
