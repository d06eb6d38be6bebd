"""Finds where inside a graph the compiled results part, by compiling it again with its inner values as outputs.

Further outputs change what the compiler fuses, and may make the fault go. So all values are tried first, then only
those that leave a module.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pytest_accelsmoke.precision.compiled.graphs import CapturedGraph
from pytest_accelsmoke.precision.compiled.parting import Parting, first_parting
from pytest_accelsmoke.precision.compiled.snapshot import Graph, Snapshot


class Location(NamedTuple):
    node: fx.Node
    parting: Parting
    # False if the node only stands for its module.
    is_exact: bool


def locate_forward(graph: CapturedGraph, snapshot: Snapshot) -> Location | None:
    for nodes in (graph.tensors, graph.module_ends(graph.tensors)):
        if parting := _forward_parting(graph, snapshot, nodes):
            return Location(nodes[parting.position], parting, nodes is graph.tensors)
    return None


def locate_backward(graph: CapturedGraph, snapshot: Snapshot, upstream: dict[int, Tensor]) -> Location | None:
    """Blame the last reader of the wrong gradient that the backward pass completes first."""
    order = {node: at for at, node in enumerate(graph.calls)}
    differentiable = [node for node in graph.tensors if node.meta["requires_grad"]]
    for nodes in (differentiable, graph.module_ends(differentiable), []):
        readers = {
            at: max(users, key=order.__getitem__)
            for at, node in enumerate([*graph.inputs, *nodes])
            if (users := [user for user in node.users if user in order and user.meta["is_tensor"]])
        }
        first_reads = {
            at: min(order.get(user, len(order)) for user in [*graph.inputs, *nodes][at].users) for at in readers
        }
        positions = sorted(readers, key=first_reads.__getitem__, reverse=True)
        if parting := _backward_parting(graph, snapshot, upstream, nodes, positions):
            return Location(readers[positions[parting.position]], parting, nodes is differentiable)
    return None


def _inner_values(graph: CapturedGraph, snapshot: Snapshot, variant: Graph, count: int) -> list[Any]:
    results = snapshot.results(variant)
    end = len(results) - len(graph.inputs)
    return results[end - count : end]


def _forward_parting(graph: CapturedGraph, snapshot: Snapshot, nodes: list[fx.Node]) -> Parting | None:
    shown = dict.fromkeys(nodes)
    eager, compiled = graph.showing(shown), snapshot.compile(graph.backend, graph.showing(shown))

    def values(variant: Graph = eager) -> list[Any]:
        return _inner_values(graph, snapshot, variant, len(nodes))

    return first_parting(values(compiled), values(), values)


def _backward_parting(
    graph: CapturedGraph, snapshot: Snapshot, upstream: dict[int, Tensor], nodes: list[fx.Node], positions: list[int]
) -> Parting | None:
    probed = dict.fromkeys(nodes)
    shapes = _inner_values(graph, snapshot, graph.showing(probed), len(nodes))
    snapshot = snapshot.with_inputs([torch.zeros_like(value).requires_grad_() for value in shapes])
    eager, compiled = graph.probed(probed), snapshot.compile(graph.backend, graph.probed(probed))

    def gradients(variant: Graph = eager) -> Sequence[Any]:
        found = snapshot.gradients(variant, upstream)
        return [found[at] for at in positions]

    return first_parting(gradients(compiled), gradients(), gradients)
