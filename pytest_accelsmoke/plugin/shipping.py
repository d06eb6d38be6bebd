"""Pickles a test's function for another process, nested functions and pytest's rewritten asserts included."""

import builtins
import importlib
import importlib.util
import io
import marshal
import pickle
import sys
import types
from typing import Any


def pack(value: object) -> bytes:
    """Read it with `pickle.loads`."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.ModuleType):
            return _module, (obj.__name__, getattr(obj, "__file__", None))
        if isinstance(obj, types.FunctionType) and _is_the_tests_own(obj):
            cells = tuple(cell.cell_contents for cell in obj.__closure__ or ())
            home = obj.__globals__["__name__"], obj.__globals__.get("__file__")
            return _function, (marshal.dumps(obj.__code__), home, obj.__defaults__, obj.__kwdefaults__, cells)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(obj, torch.Tensor) and obj.device.type != "cpu":
            # Loading it would open the device in a process that must not have it.
            return obj.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _is_the_tests_own(function: types.FunctionType) -> bool:
    if function.__module__ == __name__:
        return False
    return "<" in function.__qualname__ or ("@pytest_ar" in function.__globals__ and _is_a_test_file(function))


def _is_a_test_file(function: types.FunctionType) -> bool:
    """pytest also rewrites the asserts of installed plugins."""
    return "site-packages" not in function.__code__.co_filename and not function.__module__.startswith(
        "pytest_accelsmoke."
    )


def _function(
    code: bytes, home: tuple[str, str | None], defaults: Any, keyword_defaults: Any, cells: tuple[Any, ...]
) -> types.FunctionType:
    namespace = vars(_module(*home))
    namespace.update({"@py_builtins": builtins, "@pytest_ar": importlib.import_module("_pytest.assertion.rewrite")})
    function = types.FunctionType(marshal.loads(code), namespace, None, defaults, tuple(map(types.CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function


def _module(name: str, path: str | None) -> types.ModuleType:
    """By its file where its name is not enough, as with pytest's `importlib` import mode."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        spec = importlib.util.spec_from_file_location(name, path) if path else None
        if spec is None or spec.loader is None or not name.startswith(error.name or ""):
            raise
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
