"""Writes one rank's folder. Each line goes straight to the kernel, so a crash loses nothing that had finished."""

import ctypes
import itertools
import json
import shutil
import threading
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from pytest_accelsmoke import __version__
from pytest_accelsmoke.operations.rounding import rounding_of
from pytest_accelsmoke.operations.tensors import dtype_name, on_host, shape_of
from pytest_accelsmoke.precision import dump, tensor_files
from pytest_accelsmoke.precision.dump import Operand, Operation, Summary
from pytest_accelsmoke.precision.options import Options
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.sites import full_stack
from pytest_accelsmoke.precision.record.statistics import summarise
from pytest_accelsmoke.precision.record.storages import Block, Storages, layout_key, summary_key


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

    def pause(self) -> None:
        self._write('{"event":"end"}')
        self._file.close()

    def read_inputs(self, call: RecordedCall) -> list[Operand]:
        # A collective other than a reduction may be handed a buffer to fill.
        unknown = call.operator.kind == "collective" and "reduce" not in call.operator.family
        return self._operands(call.inputs, measure=not (unknown or call.moves_garbage), with_producer=True)

    def record(self, call: RecordedCall, inputs: list[Operand]) -> None:
        operator = call.operator
        # A collective's result arrives later.
        known = operator.kind != "collective" and not call.moves_garbage
        outputs = self._operands(call.outputs, measure=known, with_producer=False)
        stack = full_stack() if self._options.stacks else None
        rounding = rounding_of(call)
        # CUDA updates all parameters in one `_foreach` call where the CPU makes a call for each.
        parts = max(len(outputs), 1) if operator.is_foreach else 1
        listed = len(inputs) - len(inputs) % parts
        for part in range(parts):
            operands = inputs[part:listed:parts] + inputs[listed:], outputs[part::parts]
            scalars = ", ".join(map(repr, call.scalars(part)))
            operation = Operation(call.place, operator.kind, *operands, scalars, call.is_random, rounding, stack)
            self._write(dump.encode(operation))

    def _operands(self, tensors: list[Tensor], *, measure: bool, with_producer: bool) -> list[Operand]:
        blocks = [self._storages.block(tensor) for tensor in tensors]
        summaries = self._summaries(tensors, blocks) if measure else [None] * len(tensors)
        operands = []
        for tensor, block, summary in zip(tensors, blocks, summaries, strict=True):
            file = None
            if summary is not None and self._options.tensors and not self.capped:
                key = layout_key(tensor)
                file = block.files[key] = block.files.get(key) or self._store(tensor)
            producer = block.producer if with_producer else None
            operands.append(Operand(shape_of(tensor), dtype_name(tensor), summary, producer, file))
        return operands

    def _summaries(self, tensors: list[Tensor], blocks: list[Block]) -> list[Summary | None]:
        keys = [summary_key(tensor) for tensor in tensors]
        summaries = [block.summaries.get(key) for block, key in zip(blocks, keys, strict=True)]
        if missing := [at for at, summary in enumerate(summaries) if summary is None and not blocks[at].work_space]:
            for at, summary in zip(missing, summarise([tensors[at] for at in missing]), strict=True):
                summaries[at] = blocks[at].summaries[keys[at]] = summary
        return summaries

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
