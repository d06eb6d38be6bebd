"""Which differences in a result are to be expected of two healthy runs."""

import math
import re

from pytest_accelsmoke.operations.names import family_of
from pytest_accelsmoke.precision.dump import Operand, Operation

# The least difference in the inputs of these can give any difference in their results.
_UNSTABLE = re.compile(
    r"threshold_backward|(leaky_relu|hardtanh|hardswish|hardsigmoid|abs|prelu\w*)_backward|sign|sgn|round|floor\w*|ceil"
    r"|trunc|frac|remainder|fmod|div|addcdiv|reciprocal|rsqrt|log\w*(?<!softmax)|tan|linalg_\w+"
)
# A tensor whose norm is under this many times its largest element is ruled by that one element.
_DOMINANCE = 2
# An absolute error in their input goes into their result unchanged, however large the input is.
PERIODIC = ("sin", "cos", "polar", "remainder", "fmod", "frac")
_KEEP_ABSOLUTE_ERROR = (*PERIODIC, "log_softmax")
# An absolute error in their input becomes a relative one.
_EXPONENTIAL = ("exp", "exp2", "expm1", "sinh", "cosh", "softmax")
# They subtract the mean.
_CENTRING = ("layer_norm", "batch_norm", "group_norm", "var", "std", "var_mean", "std_mean")
# A mask this large drowns the other elements, so that an error in them no longer shows.
MASK_SIZE = 1e4
_ADDS = ("add", "sub", "rsub", "lerp", "addcmul")


def is_unstable(operation: Operation, output: Operand) -> bool:
    """Also true of whole numbers that are drawn from real ones: comparisons, and positions of maxima."""
    is_whole = "int" in output.dtype or output.dtype == "bool"
    if family_of(operation.place.op) == "div" and len(operation.inputs) == 1:
        return is_whole  # By a constant.
    return is_whole or bool(_UNSTABLE.fullmatch(family_of(operation.place.op)))


def is_scaled(a: Operand, b: Operand) -> bool:
    """Whether the norm and both extremes changed by one factor, which noise does not do to many elements."""
    first, second = a.summary, b.summary
    if first is None or second is None or not 0 < _DOMINANCE * first.peak < first.norm or "int" in a.dtype:
        return False
    change = second.norm / first.norm - 1
    extremes = [after / before - 1 for before, after in ((first.min, second.min), (first.max, second.max)) if before]
    return all(abs(extreme - change) < abs(change) / 2 for extreme in extremes)


def summary_margin(output: Operand) -> float:
    """Summaries hide most of the noise in a large input, and a small output shows it again."""
    return 3 + 64 / math.sqrt(max(output.elements, 1))


def magnification(operation: Operation, output: Operand) -> float:
    """Estimate how many times a correct forward operation magnifies the relative error of its input."""
    family = family_of(operation.place.op)
    source = operation.inputs[-1 if family == "polar" else 0] if operation.inputs else None
    if source is None or source.summary is None or output.summary is None or output.summary.norm <= 0:
        return 1.0
    low, high, mean, norm, *_ = source.summary
    is_masked = low <= -MASK_SIZE and family not in PERIODIC
    if family in _EXPONENTIAL:
        factor = abs(high)  # The largest input gives the largest result.
    elif family in _KEEP_ABSOLUTE_ERROR and not is_masked:
        factor = norm / output.summary.norm
    elif family in ("log", "log2", "log10"):
        factor = math.sqrt(output.elements) / output.summary.norm
    elif family == "pow" and len(operation.inputs) == 1 and "Tensor_Scalar" in operation.place.op:
        factor = _size_of(operation.scalars)
    elif family == "pow":
        factor = operation.inputs[-1].summary.peak if operation.inputs[-1].summary else 1.0
    elif family in ("prod", "cumprod"):
        factor = max(source.shape, default=1) if family == "cumprod" else source.elements / max(output.elements, 1)
    elif family in _CENTRING and norm:
        factor = 1 / math.sqrt(max(1 - (mean / norm) ** 2 * source.elements, 1e-12))
    elif family in _ADDS:
        sizes = (x.summary.norm / math.sqrt(max(x.elements, 1)) for x in operation.inputs[:2] if x.summary)
        factor = max(sizes) * math.sqrt(output.elements) / output.summary.norm
    else:
        factor = 1.0
    return max(factor, 1.0)


def _size_of(scalar: str) -> float:
    try:
        return abs(float(scalar))
    except ValueError:
        return 1.0


def cancellation(operation: Operation, output: Operand, *, inputs_identical: bool) -> float:
    """How many times smaller the result is than the terms that were summed, and so how much larger its noise.

    The gradient of a bias before a normalisation is the usual case: it is 0 but for rounding, so two healthy runs
    share none of its digits.
    """
    terms = [operand for operand in operation.inputs if operand.summary is not None]
    if not terms or output.summary is None:
        return 1.0
    norms = [operand.summary.norm for operand in terms if operand.summary is not None]
    family = family_of(operation.place.op)
    if family in ("sum", "nansum") or (family.endswith("_backward") and len(output.shape) == 1):
        expected = norms[0]
    elif family == "mean":
        expected = norms[0] * output.elements / max(terms[0].elements, 1)
    elif operation.kind == "normalization" and output.elements < terms[0].elements:
        expected = norms[0] * math.sqrt(output.elements / terms[0].elements)  # The means that it keeps.
    elif family.endswith("softmax_backward") and not inputs_identical:
        expected = norms[0] * norms[-1] / math.sqrt(max(output.elements, 1))
    elif family in _ADDS and not inputs_identical:
        expected = max(norms[:2])
    elif operation.kind == "matmul" and len(terms) >= 2:
        depth = math.sqrt(terms[-2].elements * terms[-1].elements / max(output.elements, 1))
        batch = output.shape[0] if len(output.shape) == 3 else 1
        expected = norms[-2] * norms[-1] / math.sqrt(max(depth * math.sqrt(batch), 1))
    else:
        return 1.0
    if output.summary.norm <= 0:
        return math.inf if expected else 1.0
    # Terms of mixed sign fall short of `expected` by a few times in the ordinary way.
    return max(1.0, expected / output.summary.norm / (4 if inputs_identical else 1))
