"""The inputs and the settings of one call of a graph, kept so that the call can be repeated."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pytest_accelsmoke.operations.tensors import is_plain

Graph = Callable[..., Any]


class Snapshot:
    """Each repetition works on copies, and leaves the random generators as it found them."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs, _ = _copied(inputs)
        devices = {tensor.device for tensor in pytree.tree_leaves(inputs) if isinstance(tensor, Tensor)}
        self._accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self.device = str(next(iter(self._accelerators), "cpu"))
        self._random_states = self._generators()
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._accelerators)}
        }

    def results(self, graph: Graph) -> list[Any]:
        """Return the graph's outputs, then its inputs as it left them."""
        with self._settings():
            inputs, _ = _copied(self._inputs)
            return pytree.tree_leaves([graph(*inputs), inputs])

    def gradients(self, graph: Graph, upstream: dict[int, Tensor]) -> list[Tensor | None]:
        """Return the gradient of each input, given those of some outputs by their positions."""
        with self._settings():
            inputs, leaves = _copied(self._inputs)
            outputs = pytree.tree_leaves(graph(*inputs))
        sources = [leaf for leaf in leaves if leaf is not None]
        found = iter(
            torch.autograd.grad([outputs[at] for at in upstream], sources, [*upstream.values()], allow_unused=True)
        )
        return [None if leaf is None else next(found) for leaf in leaves]

    def compile(self, backend: Callable[..., Graph], graph: torch.fx.GraphModule) -> Graph:
        with self._settings():
            return backend(graph, _copied(self._inputs)[0])

    def with_inputs(self, extra: list[Tensor]) -> "Snapshot":
        """Return a snapshot for a graph that takes more inputs."""
        extended = copy.copy(self)
        extended._inputs = [*self._inputs, *extra]
        return extended

    @contextmanager
    def _settings(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._set_generators, self._generators())
            self._set_generators(self._random_states)
            undo.enter_context(torch.set_grad_enabled(self._grad_enabled))
            for kind, (dtype, enabled) in self._autocast.items():
                undo.enter_context(torch.autocast(kind, dtype, enabled=enabled, cache_enabled=False))
            # Activation checkpointing around the call must not count what a repetition saves.
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            yield

    def _generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(one).get_rng_state(one) for one in self._accelerators)]

    def _set_generators(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._accelerators, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


def _copied(inputs: Sequence[Any]) -> tuple[list[Any], list[Tensor | None]]:
    """Return copies with the same strides and sharing of memory, and for each input the leaf that gets its gradient."""
    storages: dict[object, Any] = {}
    leaves: dict[int, Tensor] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg()):
            storage = tensor.untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = storage.clone()
            twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            twin.set_(storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        else:
            twin = tensor.detach().clone()
        if tensor.requires_grad and (tensor.is_leaf or not is_plain(tensor) or 0 in tensor.stride()):
            leaves[id(twin)] = twin.requires_grad_()
        elif tensor.requires_grad:
            # The graph may write to this one, which autograd does not allow of a leaf.
            leaves[id(twin)] = twin.clone().requires_grad_()
            with torch.enable_grad():
                twin.copy_(leaves[id(twin)])
        return twin

    copies = pytree.tree_map_only(Tensor, copy_of, list(inputs))
    return copies, [leaves.get(id(twin)) for twin in copies]
