"""Writes one rank's folder. Each line goes straight to the kernel, so a crash loses nothing that had finished."""

import ctypes
import itertools
import json
import shutil
import threading
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from pytest_accelsmoke import __version__
from pytest_accelsmoke.operations.names import PRODUCT_KINDS
from pytest_accelsmoke.operations.rounding import rounding_of
from pytest_accelsmoke.operations.tensors import dtype_name, on_host, shape_of
from pytest_accelsmoke.precision import dump, tensor_files
from pytest_accelsmoke.precision.options import Options
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.sites import full_stack
from pytest_accelsmoke.precision.record.statistics import quick_summary, summarise
from pytest_accelsmoke.precision.record.storages import Block, Storages, layout_key, summary_key

_MAX_VIEWS_REMEMBERED = 64


class DumpWriter:
    def __init__(self, root: Path, name: str, options: Options, storages: Storages) -> None:
        self._options = options
        self._storages = storages
        self._lock = threading.Lock()
        self._room = options.max_size
        self._file_numbers = itertools.count()
        self.capped = False
        self.folder = _new_folder(root, name)
        self._file = (self.folder / dump.OPERATIONS_FILE).open("ab", buffering=0)
        header = {"format": dump.FORMAT, "version": dump.VERSION, "accelsmoke": __version__}
        self._write(json.dumps({**header, "torch": str(torch.__version__), "options": asdict(options)}))

    def rename(self, name: str) -> None:
        self.folder = self.folder.replace(_new_folder(self.folder.parent, name))

    def discard(self) -> None:
        self._file.close()
        shutil.rmtree(self.folder)

    def note_compile_off(self) -> None:
        self._write('{"event":"compile-off"}')

    def pause(self, *, failed: bool) -> None:
        self._write('{"event":"script-failed"}' if failed else '{"event":"end"}')
        self._file.close()

    def read_inputs(self, call: RecordedCall) -> list[str]:
        """Describe the inputs, before the call may change them."""
        # A collective other than a reduction may be handed a buffer to fill.
        unknown = call.moves_garbage or (call.operator.kind == "collective" and "reduce" not in call.operator.family)
        return self._operands(call.inputs, list(map(self._storages.block, call.inputs)), not unknown, True)

    def record(self, call: RecordedCall, inputs: list[str], blocks: list[Block]) -> None:
        """Write the finished call. `blocks` are those of its outputs."""
        operator = call.operator
        op, phase, site, step, _, index, device = call.place
        # A collective's result arrives later.
        outputs = self._operands(call.outputs, blocks, operator.kind != "collective" and not call.moves_garbage, False)
        names = dump.encode_names(phase, op, operator.kind, site, device)
        rest = (
            operator.seeded and call.is_random,
            rounding_of(call) if operator.kind in PRODUCT_KINDS else None,
            tuple(full_stack()) if self._options.stacks else None,
        )
        if not operator.is_foreach:
            scalars = [repr(value) for value in call.arguments.values() if type(value) is float or type(value) is int]
            self._write(
                dump.encode_line(index, step, names, inputs, outputs, dump.encode_extras(", ".join(scalars), *rest))
            )
            return
        # CUDA updates all parameters in one `_foreach` call where the CPU makes a call for each.
        parts = max(len(outputs), 1)
        listed = len(inputs) - len(inputs) % parts
        for part in range(parts):
            extras = dump.encode_extras(", ".join(map(repr, call.scalars(part))), *rest)
            operands = inputs[part:listed:parts] + inputs[listed:], outputs[part::parts]
            self._write(dump.encode_line(index, step, names, *operands, extras))

    def _operands(self, tensors: list[Tensor], blocks: list[Block], measure: bool, are_inputs: bool) -> list[str]:
        if measure and not self._options.tensors:
            operands = []
            for at, tensor in enumerate(tensors):
                block = blocks[at]
                if block.volatile or block.work_space or not (tensor.is_cpu and tensor.is_contiguous()):
                    break
                dtype, measured = tensor.dtype, block.measured
                key = dtype, tensor.storage_offset(), tensor.numel()
                summary = measured.get(key)
                if summary is None:
                    if len(measured) > _MAX_VIEWS_REMEMBERED or not (found := quick_summary(tensor)):
                        break
                    summary = measured[key] = dump.encode_summary(found)
                end = dump.encode_end(block.producer, None) if are_inputs else "}"
                operands.append(f"{_type_text(tensor.shape, dtype)}{summary}{end}")
            else:
                return operands
        return self._any_operands(tensors, blocks, measure, are_inputs)

    def _any_operands(self, tensors: list[Tensor], blocks: list[Block], measure: bool, are_inputs: bool) -> list[str]:
        """Describe tensors of any layout and device. `_operands` does the usual ones itself, faster."""
        summaries = self._summaries(tensors, blocks) if measure else [""] * len(tensors)
        operands = []
        for tensor, block, summary in zip(tensors, blocks, summaries, strict=True):
            file = None
            if summary and self._options.tensors and not self.capped:
                key = "file", layout_key(tensor)
                file = block.measured[key] = block.measured.get(key) or self._store(tensor)
            end = dump.encode_end(block.producer if are_inputs else None, file)
            operands.append(f"{_type_text(shape_of(tensor), tensor.dtype)}{summary}{end}")
        return operands

    def _summaries(self, tensors: list[Tensor], blocks: list[Block]) -> list[str]:
        keys = [summary_key(tensor) for tensor in tensors]
        texts = [block.measured.get(key) for block, key in zip(blocks, keys, strict=True)]
        missing = [at for at, text in enumerate(texts) if text is None and not blocks[at].work_space]
        for at, summary in zip(missing, summarise([tensors[at] for at in missing]), strict=True):
            if len(blocks[at].measured) > _MAX_VIEWS_REMEMBERED:
                blocks[at].measured.clear()
            texts[at] = blocks[at].measured[keys[at]] = dump.encode_summary(summary)
        return [text or "" for text in texts]

    def _store(self, tensor: Tensor) -> str | None:
        values = on_host(tensor)
        if values is None:
            return None
        values = values.resolve_conj().resolve_neg()
        if values.is_complex():
            values = torch.view_as_real(values)
        if dtype_name(values) not in tensor_files.STORED_DTYPES:
            values = values.double()
        values = values.contiguous()
        size = values.numel() * values.element_size()
        header = tensor_files.header_for(dtype_name(values), tuple(values.shape))
        self._room -= len(header) + size
        if self._room < 0:
            self.capped = True
            self._write('{"event":"size-cap"}')
            return None
        name = f"{dump.TENSORS_FOLDER}/{next(self._file_numbers):07}.safetensors"
        (self.folder / dump.TENSORS_FOLDER).mkdir(exist_ok=True)
        with (self.folder / name).open("wb") as file:
            file.write(header)
            # Not through `numpy()`, after which torch refuses to resize the user's tensor.
            file.write((ctypes.c_char * size).from_address(values.data_ptr()))
        return name

    def _write(self, text: str) -> None:
        line = f"{text}\n".encode()
        with self._lock:
            if self._file.closed:
                self._file = (self.folder / dump.OPERATIONS_FILE).open("ab", buffering=0)
            while line:
                line = line[self._file.write(line) :]


@lru_cache(maxsize=1 << 12)
def _type_text(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return dump.encode_type(shape, str(dtype).removeprefix("torch."))


def _new_folder(root: Path, name: str) -> Path:
    """`rank0`, or `rank0.1` for the next process that has this rank, as after a restart."""
    repeat = 0
    while True:
        folder = root / (f"{name}.{repeat}" if repeat else name)
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            repeat += 1
