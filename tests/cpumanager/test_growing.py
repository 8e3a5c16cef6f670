"""Among too many sets of nodes to try, the closest is sought by growing one from each node."""

from hypothesis import given
from hypothesis import strategies as st

from corelet.cpumanager.node_sets import NodeGraph

NODES = 16


def plainly_grown(distances, counts, need, width, first):
    def total(nodes):
        return sum(distances[a][b] for a in nodes for b in nodes)

    def within_reach(nodes):
        others = sorted((counts[n] for n in range(NODES) if n not in nodes), reverse=True)
        return sum(counts[n] for n in nodes) + sum(others[: width - len(nodes)]) >= need

    chosen = [first]
    while len(chosen) < width:
        options = ([*chosen, node] for node in range(NODES) if node not in chosen)
        chosen = min(filter(within_reach, options), key=total)
    return sum(1 << node for node in chosen)


@given(st.randoms(use_true_random=True), st.integers(5, 11))
def test_the_best_set_is_that_of_plain_growth(chance, width):
    distances = [[chance.choice([10, 12, 21, 32]) for _ in range(NODES)] for _ in range(NODES)]
    counts = [chance.randint(6, 8) for _ in range(NODES)]
    need = sum(sorted(counts)[-width:]) - chance.randint(2, 6)  # Any node can be in a set.
    graph = NodeGraph([0] * NODES, distances)
    sets = [plainly_grown(distances, counts, need, width, first) for first in range(NODES)]
    sets.append(graph.best(counts, need, width))
    closest = min(sets, key=lambda nodes: (graph.total_distance(nodes), nodes))
    assert graph.best(counts, need, width, closest=True) == closest
