"""Groups of operations that are alike in whether a healthy kernel repeats its bits. A back end names those that do.

An operation that is in no group is never run twice, and its bits never count.
"""

import re
from functools import cache

# The first pattern that fits a family gives its group. Whatever else is pointwise is `elementwise`.
_GROUPS = {
    # Each element of the result comes from fixed elements of the inputs, so that no order of threads can change it.
    "elementwise": r"to|copy|clone|cat|stack|repeat|flip|roll|item|constant_pad_nd|tri[lu]|where|masked_fill"
    r"|index|index_select|gather|embedding|(slice|select)_backward|dropout_backward|floor_divide|fused_(adamw?|sgd)"
    r"|upsample_nearest2d|mse_loss_backward"
    r"|(new_)?(zeros|ones|full)(_like)?|zero|fill|arange|scalar_tensor"
    r"|((leaky_)?relu|gelu|silu|elu|mish|(hard)?sigmoid|(hard)?tanh|hardswish|softplus|threshold)(_backward)?",
    # Sums in an order that is fixed by the shape, unless the vendor joins partial sums with atomic additions.
    "reductions": r"sum|mean|a?(min|max)|aminmax|arg(min|max)|(linalg_vector_)?norm|powsum|(var|std)(_mean)?|all|any"
    r"|((log_)?softmax|(layer|rms|group)_norm)(_backward)?|max_pool2d|(adaptive_)?avg_pool2d|topk|sort|mse_loss",
    # An Ascend has `matmul` as one operation.
    "products": r"(add|b|baddb|scaled_|int_)?mm|matmul",
    "attention": r"attention",
    # The vendor's library picks among algorithms, by the memory that is free if not by timing.
    "convolutions": r"(convolution|batch_norm)(_backward)?",
    # Many threads add into, or write to, one element.
    "accumulations": r"(attention|embedding_dense|max_pool2d|(adaptive_)?avg_pool2d|upsample_nearest2d)_backward"
    r"|nll_loss(_backward)?|index_(add|copy|put|put_impl)|scatter(_add)?|cumsum|histc",
    # They repeat from the same state of the generator.
    "random": r"randn?|randint|randperm|rand_like|randn_like|normal|uniform|bernoulli|multinomial|exponential|dropout",
}


@cache
def group_of(family: str, kind: str) -> str | None:
    """Return the group of one of torch's own operations."""
    otherwise = "elementwise" if kind == "elementwise" else None
    return next((group for group, pattern in _GROUPS.items() if re.fullmatch(pattern, family)), otherwise)
