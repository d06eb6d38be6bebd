"""Reads a pickle as data. Nothing is imported or called: a class or a call becomes a record of what was asked.

`pickle.Unpickler` with a harmless `find_class` would be as safe from code, but one damaged memo index makes it
allocate gigabytes, and a deeply nested key crashes the interpreter.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

MAX_OPERATIONS = 20_000_000

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY: dict[str, Callable[[], Any]] = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_FRAMING = {"PROTO", "FRAME", "STOP"}
_DICT_CLASSES = {"OrderedDict", "defaultdict", "dict"}
# Those that only push their argument: numbers, text and bytes.
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and not opcode.stack_before and opcode.stack_after not in ([], [pickletools.anyobject])
}


@dataclass(eq=False, repr=False, slots=True)
class Stub:
    """A class or function of this name, or the result of calling it."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    # What was put into it, if it is some kind of dict.
    items: dict[Any, Any] = field(default_factory=dict)

    @property
    def attributes(self) -> Any:
        return attributes_of(self.state)


def attributes_of(state: Any) -> Any:
    """Return an object's attributes by name. One with slots is pickled as a pair: its `__dict__`, then the slots."""
    return (state[0] or {}) | state[1] if isinstance(state, tuple) and len(state) == 2 else state


def load(stream: IO[bytes], persistent_ids: list[Any] | None = None, needs: set[str] | None = None) -> Any:
    """Read the next pickle in `stream`. Each persistent id becomes the argument of a Stub, and is added to the list.

    `needs` receives what a restricted unpickler would have to allow: each `module.name`, and any protocol above 3.
    """
    needs = set() if needs is None else needs
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name = opcode.name
        if name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _LITERALS:
            stack.append(argument)
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name == "MARK":
            below_marks.append(stack)
            stack = []
        elif name == "BINPERSID":
            if persistent_ids is not None:
                persistent_ids.append(stack[-1])
            stack[-1] = Stub("persistent", (stack[-1],))
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, below_marks.pop()
            _apply_to_marked(name, marked, stack)
        else:
            if name == "GLOBAL":
                needs.add(str(argument).replace(" ", "."))
            elif name == "PROTO" and argument not in (2, 3):
                needs.add(f"pickle protocol {argument}")
            _apply(name, argument, stack)
        if count > MAX_OPERATIONS:
            raise ValueError(f"more than {MAX_OPERATIONS} pickle operations")
    return stack.pop()


def _apply_to_marked(name: str, marked: list[Any], stack: list[Any]) -> None:
    if name == "TUPLE":
        stack.append(tuple(marked))
    elif name == "SETITEMS":
        _set_items(stack[-1], marked)
    elif name in ("APPENDS", "ADDITEMS"):
        _append(stack[-1], marked)
    elif name in ("LIST", "FROZENSET"):
        stack.append(marked)
    elif name == "DICT":
        stack.append({})
        _set_items(stack[-1], marked)
    elif name != "POP_MARK":
        raise ValueError(f"pickle operation {name}")


def _apply(name: str, argument: Any, stack: list[Any]) -> None:
    if name in _SHORT_TUPLES:
        stack.append(tuple(_pop(stack, _SHORT_TUPLES[name])))
    elif name in _CONSTANTS:
        stack.append(_CONSTANTS[name])
    elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        function, arguments, *_ = _pop(stack, 3 if name == "NEWOBJ_EX" else 2)
        stack.append(_call(function, arguments))
    elif name in _EMPTY:
        stack.append(_EMPTY[name]())
    elif name == "GLOBAL":
        stack.append(Stub(argument.rpartition(" ")[2]))
    elif name == "STACK_GLOBAL":
        stack.append(Stub(_pop(stack, 2)[1].strip()))
    elif name == "BUILD":
        state = stack.pop()
        if isinstance(stack[-1], Stub):
            stack[-1].state = state
    elif name == "SETITEM":
        pair = _pop(stack, 2)
        _set_items(stack[-1], pair)
    elif name == "APPEND":
        item = _pop(stack, 1)
        _append(stack[-1], item)
    elif name == "POP":
        stack.pop()
    elif name not in _FRAMING:
        raise ValueError(f"pickle operation {name}")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _call(function: Stub, arguments: Any) -> Any:
    if not isinstance(arguments, tuple):
        raise ValueError("a call without arguments")
    if function.name == "Size":
        return arguments[0]
    if function.name in _DICT_CLASSES:
        result: dict[Any, Any] = {}
        if arguments and isinstance(arguments[0], list):  # Python 2 passed the pairs here.
            _set_items(result, [part for pair in arguments[0] for part in pair[:2]])
        return result
    return Stub(function.name, arguments)


def _set_items(target: Any, keys_and_values: list[Any]) -> None:
    items = target.items if isinstance(target, Stub) else target
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        # Hashing a nested tuple can overflow the C stack, or take for ever.
        items[Stub("tuple", key) if isinstance(key, tuple) else key] = value


def _append(target: Any, values: list[Any]) -> None:
    if not isinstance(target, Stub):
        target.extend(values)
