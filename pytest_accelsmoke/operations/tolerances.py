"""How far two healthy results of one operation may be apart, by dtype."""

import math
from collections.abc import Iterable, Sequence

# Relative errors over a whole tensor. Those of the 16-bit types are under 1%, yet above their rounding.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 6e-3, "float8": 0.15}
# In a tensor with fewer elements than this, rounding does not average out.
FEW_ELEMENTS = 32
_FEW_ELEMENTS_FACTOR = 2.5
# One element may be this much further off than the tensor as a whole.
PEAK_FACTOR = 4

# Kernels that add many rows into one, and that may keep the running sum in 16 bits.
_RUNNING_SUMS = ("embedding_dense_backward", "index_add", "index_put", "index_put_impl", "scatter_add", "put")
_MAX_RUNNING_SUM_TOLERANCE = 0.25

_SAME_AS = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}


def tolerance_of(dtypes: Iterable[str | None], elements: int = FEW_ELEMENTS) -> float:
    """The tolerance of the coarsest of `dtypes`; 0 if all are exact."""
    names = (_SAME_AS.get(dtype, dtype.partition("_")[0]) for dtype in dtypes if dtype)
    tolerance = max((TOLERANCES.get(name, 0.0) for name in names), default=0.0)
    return tolerance * _FEW_ELEMENTS_FACTOR if elements < FEW_ELEMENTS else tolerance


def tolerance_of_result(family: str, dtypes: Iterable[str | None], shape: Sequence[int], largest_input: int) -> float:
    """As `tolerance_of`, but a 16-bit running sum, such as the gradient of a bias, gets more for each term."""
    elements = math.prod(shape)
    tolerance = tolerance_of(dtypes, elements)
    if tolerance <= TOLERANCES["float32"] * _FEW_ELEMENTS_FACTOR:
        return tolerance
    if family in _RUNNING_SUMS:
        terms = largest_input / max([1, *shape[-1:]])
    elif family.endswith(("norm_backward", "convolution_backward")) and len(shape) == 1:
        terms = largest_input / max(elements, 1)
    else:
        return tolerance
    return max(tolerance, min(tolerance * math.sqrt(terms) / 2, _MAX_RUNNING_SUM_TOLERANCE))
