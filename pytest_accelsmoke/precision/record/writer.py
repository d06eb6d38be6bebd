"""Writes one rank's folder. Each line goes straight to the kernel, so a crash loses nothing that had finished."""

import ctypes
import itertools
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from pytest_accelsmoke import __version__
from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.rounding import rounding_of
from pytest_accelsmoke.operations.tensors import dtype_name, on_host
from pytest_accelsmoke.precision import dump, tensor_files
from pytest_accelsmoke.precision.options import Options
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.operands import describe_any, describe_usual
from pytest_accelsmoke.precision.record.sites import full_stack
from pytest_accelsmoke.precision.record.storages import KNOWS_SHARING, Block, Storages


class DumpWriter:
    def __init__(self, root: Path, name: str, options: Options, storages: Storages) -> None:
        self._options = options
        self._storages = storages
        self._room = options.max_size
        self._file_numbers = itertools.count()
        self.capped = False
        self.folder = _new_folder(root, name)
        self._file = (self.folder / dump.OPERATIONS_FILE).open("ab", buffering=0)
        header = {"format": dump.FORMAT, "version": dump.VERSION, "accelsmoke": __version__}
        self.write(json.dumps({**header, "torch": str(torch.__version__), "options": asdict(options)}))

    def rename(self, name: str) -> None:
        self.folder = self.folder.replace(_new_folder(self.folder.parent, name))

    def discard(self) -> None:
        self._file.close()
        shutil.rmtree(self.folder)

    def note_compile_off(self) -> None:
        self.write('{"event":"compile-off"}')

    def pause(self, *, failed: bool) -> None:
        self.write('{"event":"script-failed"}' if failed else '{"event":"end"}')
        self._file.close()

    def read_inputs(self, call: RecordedCall) -> list[str]:
        """Describe the inputs, before the call may change them."""
        # A collective other than a reduction may be handed a buffer to fill.
        unknown = call.moves_garbage or (call.operator.kind == "collective" and "reduce" not in call.operator.family)
        return self._operands(call.inputs, list(map(self._storages.block, call.inputs)), not unknown, None)

    def record(self, call: RecordedCall, inputs: list[str], blocks: list[Block]) -> None:
        """Write the finished call. `blocks` are those of its outputs."""
        operator = call.operator
        op, phase, site, step, _, index, device = call.place
        # A collective's result arrives later.
        outputs = self._operands(call.outputs, blocks, operator.kind != "collective" and not call.moves_garbage, index)
        names = dump.encode_names(phase, op, operator.kind, site, device)
        stack = tuple(full_stack()) if self._options.stacks else None
        if not operator.is_foreach:
            self.write(dump.encode_line(index, step, names, inputs, outputs, extras_of(call, stack)))
            return
        # CUDA updates all parameters in one `_foreach` call where the CPU makes a call for each.
        parts = max(len(outputs), 1)
        listed = len(inputs) - len(inputs) % parts
        for part in range(parts):
            extras = dump.encode_extras(", ".join(map(repr, call.scalars(part))), call.is_random, None, stack)
            operands = inputs[part:listed:parts] + inputs[listed:], outputs[part::parts]
            self.write(dump.encode_line(index, step, names, *operands, extras))

    def _operands(self, tensors: list[Tensor], blocks: list[Block], measure: bool, written_by: int | None) -> list[str]:
        may_be_usual = measure and KNOWS_SHARING and not self._options.tensors
        if may_be_usual and (usual := describe_usual(tensors, self._storages, written_by)):
            return usual
        store = self._store if self._options.tensors and not self.capped else None
        return describe_any(tensors, blocks, measure=measure, are_inputs=written_by is None, store=store)

    def _store(self, tensor: Tensor) -> str | None:
        values = None if self.capped else on_host(tensor)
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
            self.write('{"event":"size-cap"}')
            return None
        name = f"{dump.TENSORS_FOLDER}/{next(self._file_numbers):07}.safetensors"
        (self.folder / dump.TENSORS_FOLDER).mkdir(exist_ok=True)
        with (self.folder / name).open("wb") as file:
            file.write(header)
            # Not through `numpy()`, after which torch refuses to resize the user's tensor.
            file.write((ctypes.c_char * size).from_address(values.data_ptr()))
        return name

    def write(self, text: str) -> None:
        """Append a line. That takes one system call, so the lines of several threads do not mix."""
        line = f"{text}\n".encode()
        if self._file.closed:
            self._file = (self.folder / dump.OPERATIONS_FILE).open("ab", buffering=0)
        while (written := self._file.write(line)) < len(line):
            line = line[written:]


def extras_of(call: Call, stack: tuple[str, ...] | None) -> str:
    """Return the fields of a line that follow its tensors."""
    scalars = [repr(value) for value in call.arguments.values() if type(value) is float or type(value) is int]
    return dump.encode_extras(", ".join(scalars), call.is_random, rounding_of(call), stack)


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
