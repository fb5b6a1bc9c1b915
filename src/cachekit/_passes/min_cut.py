"""Computes a minimum cut with Dinic's algorithm.

SciPy has one, but importing it takes longer than this takes on a physics step.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable


def find_source_side[Node: Hashable](
    edges: Iterable[tuple[Node, Node, float]], source: Node, sink: Node
) -> set[Node]:
    """Return the smallest set of nodes that a minimum cut separates from `sink`.

    Args:
        edges: The tail, head and capacity of each edge. A capacity is an integer or infinite.
        source: A node whose paths to `sink` each have a finite edge.
        sink: Another node.
    """
    residual: dict[Node, dict[Node, float]] = collections.defaultdict(dict)
    for tail, head, capacity in edges:
        residual[tail][head] = residual[tail].get(head, 0) + capacity
        residual[head].setdefault(tail, 0)
    while sink in (successors := _build_level_graph(residual, source)):
        _push_blocking_flow(residual, successors, source, sink)
    return set(successors)


def _build_level_graph[Node](
    residual: dict[Node, dict[Node, float]], source: Node
) -> dict[Node, list[Node]]:
    """Map each node that `source` reaches to its successors on shortest paths from `source`."""
    levels = {source: 0}
    successors: dict[Node, list[Node]] = {}
    queue = [source]
    for node in queue:
        next_level = levels[node] + 1
        successors[node] = heads = []
        for head, capacity in residual[node].items():
            if capacity:
                if head not in levels:
                    levels[head] = next_level
                    queue.append(head)
                if levels[head] == next_level:
                    heads.append(head)
    return successors


def _push_blocking_flow[Node](
    residual: dict[Node, dict[Node, float]],
    successors: dict[Node, list[Node]],
    source: Node,
    sink: Node,
) -> None:
    path = [source]
    while path:
        node = path[-1]
        if node == sink:
            edges = list(itertools.pairwise(path))
            flow = min(residual[tail][head] for tail, head in edges)
            for tail, head in edges:
                residual[tail][head] -= flow
                residual[head][tail] += flow
            path = [source]
        elif not successors[node]:
            path.pop()
            if path:
                successors[path[-1]].pop()
        elif residual[node][successors[node][-1]]:
            path.append(successors[node][-1])
        else:
            successors[node].pop()
