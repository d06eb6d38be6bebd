"""A copy of a graph that torch.compile captured, and variants of it that show the values inside."""

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, fx

from pytest_accelsmoke.precision.compiled.snapshot import Graph
from pytest_accelsmoke.precision.findings import Site
from pytest_accelsmoke.precision.record.sites import owner_of

_Copies = dict[fx.Node, fx.Node]
_FRAME = re.compile(r'File "(.+)", line (\d+)')
# As in `L['self']._modules['layers']._modules['0']` and `L['model'].layers[0]`.
_PATH_PART = re.compile(r"\w+")
_NOT_IN_PATH = {"L", "G", "_modules", "getattr", "_orig_mod", "_checkpoint_wrapped_module"}


class CapturedGraph:
    """Make it before the back end runs, since a back end may rewrite its graph."""

    def __init__(self, module: fx.GraphModule, backend: Callable[..., Graph]) -> None:
        # Under DDP the back end is wrapped in one that splits the graph, which works only while tracing.
        self.backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
        graph = fx.Graph()
        copies: _Copies = {}
        for node in module.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            example = node.meta.get("example_value")
            copies[node].meta = {
                "stack_trace": node.meta.get("stack_trace") or "",
                "modules": [*(node.meta.get("nn_module_stack") or {}).values()],
                "is_tensor": isinstance(example, Tensor),
                "requires_grad": isinstance(example, Tensor) and example.requires_grad,
            }
        self.eager = fx.GraphModule(module, graph)
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.calls = [node for node in graph.nodes if node.op.startswith("call_")]
        self.tensors = [node for node in self.calls if node.meta["is_tensor"]]
        # By phase, then by position: the errors that rounding was found to explain.
        self.allowances: dict[str, dict[int, float]] = {"forward": {}, "backward": {}}

    @property
    def communicates(self) -> bool:
        graphs = (module.graph for module in self.eager.modules() if isinstance(module, fx.GraphModule))
        return any("c10d" in str(node.target) for graph in graphs for node in graph.nodes)

    def module_ends(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """Return the nodes whose results leave their module."""
        return [node for node in nodes if any(user.meta["modules"] != node.meta["modules"] for user in node.users)]

    def showing(self, nodes: Collection[fx.Node]) -> fx.GraphModule:
        """Return the graph with the results of `nodes` as outputs, after its own."""
        graph = fx.Graph()
        copies: _Copies = {}
        shown: list[fx.Node] = []
        for node in self.eager.graph.nodes:
            if node.op == "output":
                graph.output((*fx.map_arg(node.args[0], copies.__getitem__), *shown))
                break
            copies[node] = _bare_copy(graph, node, copies)
            if node in nodes:
                shown.append(graph.call_method("clone", (copies[node],)))  # A later node may write to it.
        return fx.GraphModule(self.eager, graph)

    def probed(self, nodes: Collection[fx.Node]) -> fx.GraphModule:
        """Return the graph with a further input added to each result of `nodes`, whose gradient is that result's."""
        graph = fx.Graph()
        copies: _Copies = {}
        for node in self.inputs:
            copies[node] = _bare_copy(graph, node, copies)
        probes = {node: graph.placeholder(f"probe_{node.name}") for node in nodes}
        for node in self.eager.graph.nodes:
            if node.op != "placeholder":
                copies[node] = _bare_copy(graph, node, copies)
            if node in probes:
                copies[node] = graph.call_function(operator.add, (copies[node], probes[node]))
        return fx.GraphModule(self.eager, graph)


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def site_of(node: fx.Node, running: str) -> Site:
    """Return a node's module and line. `running` is the path of the module that called the graph, if any."""
    lines = [(owner_of(file), f"{file}:{line}") for file, line in _FRAME.findall(node.meta["stack_trace"])]
    user = next((line for owner, line in reversed(lines) if owner == "user"), "")
    library = next((line for owner, line in reversed(lines) if owner in ("user", "library")), "")
    return Site(_module_of(node, running), user or library, library if user and library != user else "")


def _module_of(node: fx.Node, running: str) -> str:
    modules: list[tuple[str, Any]] = node.meta["modules"]
    if not modules:
        return running
    outermost, innermost = (_parts(modules[at][0]) for at in (0, -1))
    if running and innermost[0] in ("self", "fn"):
        return ".".join([running, *innermost[1:]])
    if innermost[: len(outermost)] == outermost:
        return ".".join([getattr(modules[0][1], "__name__", outermost[-1]), *innermost[len(outermost) :]])
    return ".".join(innermost)


def _parts(path: str) -> list[str]:
    return [part for part in _PATH_PART.findall(path) if part not in _NOT_IN_PATH] or [path]


def _bare_copy(graph: fx.Graph, node: fx.Node, copies: _Copies) -> fx.Node:
    copy = graph.node_copy(node, copies.__getitem__)
    copy.meta = {}
    return copy
