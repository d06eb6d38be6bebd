"""What an operation's name says: its family, which is the same on every back end, and its kind."""

import re
from functools import cache

# The first pattern that fits a name gives its family. `_backward` is set aside before, and put back after.
_FAMILIES = {
    "convolution": r"(\w+_)?convolution(_overrideable|_transpose)?|conv(_transpose)?[123]d",
    "batch_norm": r"(native_|cudnn_|miopen_)?batch_norm(_legit\w*|_with_update|_no_update)?",
    "layer_norm": r"native_layer_norm",
    "group_norm": r"native_group_norm",
    "rms_norm": r"fused_rms_norm",
    "attention": r"scaled_dot_product_\w*attention\w*|(flash|efficient)_attention\w*|npu_fusion_attention",
    "softmax": r"safe_softmax",
    "dropout": r"native_dropout|npu_dropout",
    "addmm": r"linear",
    "nll_loss": r"nll_loss_forward",
    "to": r"to_copy|type_as",
    "item": r"local_scalar_dense",
    "max_pool2d": r"max_pool2d_(with_indices|forward)",
    "max_pool3d": r"max_pool3d_(with_indices|forward)",
}

# The first pattern that fits a family gives its kind.
_KINDS = {
    "matmul": r"(add|b|badd|addb|scaled_|int_|grouped_)?b?mm|matmul|(add)?mv|v?dot|einsum|trilinear",
    "recurrent": r"\w*(rnn|lstm|gru)\w*",
    "convolution": r"convolution",
    "attention": r"\w*attention\w*|transformer_encoder_layer_fwd",
    "normalization": r"(batch|layer|group|rms|instance|weight)_norm\w*",
    "loss": r"\w*loss\w*|\w*cross_entropy\w*|kl_div",
    "activation": r"(leaky_|p)?relu6?|(g|s|c)?elu|silu|mish|glu|(hard|log_)?sigmoid\w*|(hard)?tanh|hardswish|softplus"
    r"|threshold|(log_|masked_)?softmax",
    "pooling": r"\w*pool\w*|upsample\w*",
    "reduction": r"(nan|cum)?(sum|mean|prod)|a?(min|max)|aminmax|arg(min|max)|\w*norm|(var|std)(_mean)?"
    r"|logsumexp|all|any",
    "random": r"rand\w*|normal|uniform|bernoulli|multinomial|exponential|poisson|\w*dropout",
    "creation": r"(new_)?(zeros|ones|full)(_like)?|zero|fill|arange|linspace|eye|scalar_tensor|tensor",
    "copy": r"to|copy|\w+_copy(_in|_out)?|clone|(chunk_)?cat|stack|repeat|flip|roll|item|constant_pad_nd|tri[lu]",
    "indexing": r"index\w*|gather|scatter\w*|(slice|select|as_strided)(_scatter)?|masked_\w+|where|embedding\w*",
}
KINDS = (*_KINDS, "elementwise", "collective", "other")
# Their float32 inputs may be rounded to fewer bits by a healthy device.
PRODUCT_KINDS = ("matmul", "recurrent", "convolution", "attention")


def bare_name(name: str) -> str:
    """`add` for `aten.add_.Tensor`, `aten::add` and `aten._foreach_add_.List`."""
    parts = name.lower().replace("::", ".").split(".")
    return parts[1 if len(parts) > 1 else 0].strip("_").removeprefix("foreach_")


@cache
def family_of(name: str) -> str:
    forward, backward = re.subn(r"_backward(_data)?", "", bare_name(name))
    family = next((family for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, forward)), forward)
    return f"{family}_backward" if backward else family


def kind_of(name: str, *, pointwise: bool) -> str:
    if "c10d" in name.partition(".")[0]:
        return "collective"
    forward = family_of(name).removesuffix("_backward")
    otherwise = "elementwise" if pointwise else "other"
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, forward)), otherwise)


def answers_to(name: str, kind: str, typed: str) -> bool:
    """Whether a user who types `softmax`, `_softmax`, `aten._softmax.default` or a kind means the operator `name`."""
    if typed.count(".") == 2:
        return typed == name.lower()
    family = family_of(name)
    return typed == kind or family_of(typed) in (family, family.removeprefix("fused_"))
