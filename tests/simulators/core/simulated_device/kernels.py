"""The device's kernels: each runs the CPU's on the same memory, with the vendor's oddities and the planted fault."""

import functools
import random

import torch

from simulated_device import arithmetic, libraries
from simulated_device.tensors import HOST, map_tensors, on_device, on_host, tensors_in

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")

# torch builds these from other operators on the CPU, but leaves them to the vendor elsewhere.
VENDORS_OWN = ("convolution", "convolution_backward", "copy_", "_to_copy")
TAKES_HOST_TENSORS = {"copy", "index", "index_put", "_index_put_impl"}
ALLOCATES_ONLY = {"empty", "empty_strided"}


def register(runtime):
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name.removeprefix("aten::") for name in with_cpu_kernel if name.startswith("aten::")}
    if runtime.dispatch_key == "CUDA":
        names.update(libraries.CUDA_ONLY)
        libraries.fuse_attention(library)
    for name in names.union(VENDORS_OWN) - {"resize_"}:
        library.impl(name, functools.partial(_kernel, runtime, name), runtime.dispatch_key)
    library.impl("resize_", functools.partial(_resize, runtime), runtime.dispatch_key)
    # Lets `Module.to` keep its parameters' identity, and so tied weights.
    library.impl("_has_compatible_shallow_copy_type", lambda *tensors: True, f"Autograd{runtime.dispatch_key}")


@functools.cache
def find_operator(full_name, namespace=aten):
    name, _, overload = full_name.partition(".")
    return getattr(getattr(namespace, name), overload or "default")


@functools.cache
def _touches_no_data(operator):
    return operator.is_view or operator.overloadpacket in (aten.set_, aten.is_set_to)


def _kernel(runtime, full_name, /, *args, **kwargs):
    operator = find_operator(full_name)
    if _touches_no_data(operator):
        return operator._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
    name = operator.overloadpacket.__name__.removesuffix("_")
    inputs = tensors_in((args, kwargs))
    target = kwargs.get("device")
    stays_on_device = target is None or target.type != "cpu"
    index = runtime.open(target if target and stays_on_device else _common_device(name, inputs))
    if target is not None:
        kwargs = {**kwargs, "device": HOST, "pin_memory": None}
    if name == "_to_copy":
        kwargs["non_blocking"] = False

    views = {id(tensor): on_host(tensor) for tensor in inputs}
    originals = {id(views[id(tensor)]): tensor for tensor in inputs}
    host_args, host_kwargs = map_tensors(lambda tensor: views[id(tensor)], (args, kwargs))
    result = _run(runtime, operator, name, index, _scalars_as_tensors(operator, host_args), host_kwargs)

    def hand_back(tensor):
        original = originals.get(id(tensor))
        if original is None:
            return on_device(runtime, tensor, index) if stays_on_device else tensor
        if original.shape != tensor.shape:
            _replace_memory(original, on_device(runtime, tensor.clone(), index))
        return original

    return map_tensors(hand_back, result)


def _run(runtime, operator, name, index, args, kwargs):
    runtime.before_operator(name)
    if name in runtime.lacks:
        raise NotImplementedError(
            f"Could not run 'aten::{name}' with arguments from the '{runtime.dispatch_key}' backend"
        )
    fault = runtime.fault(name, index)
    if fault:
        fault.interrupt()
        if fault.kind == "skip" and operator._schema.is_mutable:
            return kwargs.get("out", args[0])
    if factors := arithmetic.MATMUL_FACTORS.get(name):
        result = arithmetic.multiply(operator, args, kwargs, factors, runtime.rounding("matmul"))
    elif factors := arithmetic.CONVOLUTION_FACTORS.get(name):
        result = arithmetic.multiply(operator, args, kwargs, factors, runtime.rounding("convolution"))
    elif name in ("_softmax", "_log_softmax") and args[2]:
        # The CPU has no kernel that widens its input.
        result = operator(args[0].float(), args[1], False, **kwargs)
    elif name in ("_softmax_backward_data", "_log_softmax_backward_data") and args[0].dtype != args[3]:
        result = operator(*args[:3], args[0].dtype).to(args[3])
    else:
        result = libraries.CUDA_ONLY.get(name, operator)(*args, **kwargs)
    outputs = tensors_in(result)
    if name in runtime.unordered:
        libraries.reorder_sums(outputs)
    elif name in arithmetic.MATMUL_FACTORS and runtime.visible[index] in runtime.other_model:
        libraries.reorder_sums(outputs, random.Random(0))
    if runtime.saturates and name not in ALLOCATES_ONLY and not _is_plain_copy(name, args, outputs):
        for output in outputs:
            if output.dtype == torch.float16:
                arithmetic.saturate(output)
    if fault and (results := outputs or tensors_in(args[:1])):
        fault.corrupt(results[0])
    return result


def _is_plain_copy(name, args, outputs):
    return name in ("copy", "_to_copy") and all(tensor.dtype == outputs[0].dtype for tensor in tensors_in(args))


def _common_device(name, tensors):
    device = next((tensor.device for tensor in tensors if tensor.device != HOST), None)
    for tensor in tensors:
        allowed_from_host = tensor.device == HOST and (tensor.dim() == 0 or name in TAKES_HOST_TENSORS)
        if tensor.device != device and name != "copy" and not allowed_from_host:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}!"
            )
    return device


@functools.cache
def _tensor_places(operator):
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return ()
    return tuple(place for place, argument in enumerate(operator._schema.arguments) if str(argument.type) == "Tensor")


def _scalars_as_tensors(operator, args):
    """A number that torch had wrapped in a tensor reaches Python bare, and few operators take it back that way."""
    places = _tensor_places(operator)
    return [
        torch.tensor(value) if place in places and isinstance(value, (int, float)) else value
        for place, value in enumerate(args)
    ]


def _replace_memory(tensor, source):
    aten.set_.source_Storage_storage_offset._op_dk(
        torch.DispatchKey.CPU, tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride()
    )


def _resize(runtime, tensor, size, *, memory_format=None):
    resized = torch.empty(size, dtype=tensor.dtype, device=HOST, memory_format=memory_format)
    if resized.numel() <= tensor.numel():
        _replace_memory(tensor, tensor.as_strided(resized.shape, resized.stride()))
    else:
        resized.as_strided([tensor.numel()], [1]).copy_(on_host(tensor).flatten())
        _replace_memory(tensor, on_device(runtime, resized, tensor.device.index))
    return tensor
