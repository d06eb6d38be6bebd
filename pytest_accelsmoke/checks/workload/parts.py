"""Which parts of the workload a device runs, and in which dtypes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_accelsmoke.checks.workload import language, optimizers, products, sampling, vision
from pytest_accelsmoke.checks.workload.bench import Bench, Results


class Part(NamedTuple):
    title: str
    function: Callable[[Bench], Results]
    dtype: str = "fp32"
    # torch may refuse it, in any words, on a device or in a version that does not have it.
    is_optional: bool = False

    @property
    def name(self) -> str:
        return self.title if self.dtype == "fp32" else f"{self.title} in {self.dtype}"


_SPECIAL_PRODUCTS = {"tf32": products.tf32, "int8": products.int8, "fp8": products.fp8, "grouped": products.grouped}


def quick_parts(dtypes: Sequence[str], special_products: Sequence[str], is_one_graph: bool) -> list[Part]:
    """Every operator, each in the dtype in which jobs most often run it."""
    mixed = _mixed(dtypes)
    parts = [
        Part("the decoder", language.decoder, mixed),
        Part("the ResNet", vision.resnet),
        Part("AdamW", optimizers.single),
    ]
    if is_one_graph:
        return parts
    return [
        *parts,
        Part("the encoder", language.encoder),
        Part("the mixture of experts", language.experts),
        Part("masks and positions", language.masks),
        Part("foreach AdamW", optimizers.foreach),
        Part("SGD", optimizers.momentum),
        Part("fused Adam and AdamW", optimizers.fused, is_optional=True),
        Part("sampling", sampling.sampling),
    ]


def thorough_parts(dtypes: Sequence[str], special_products: Sequence[str], is_one_graph: bool) -> list[Part]:
    """The quick parts in every dtype, and the rarer layers, optimizers and products."""
    trained = [dtype for dtype in ("fp32", "bf16", "fp16") if dtype in dtypes]
    mixed = _mixed(dtypes)
    if is_one_graph:
        return [
            Part("the encoder", language.encoder, mixed),
            Part("the mixture of experts", language.experts),
            *(Part("products", products.plain, dtype) for dtype in trained),
        ]
    parts = [
        *(Part("the decoder", language.decoder, dtype) for dtype in trained),
        *quick_parts(dtypes, special_products, is_one_graph),
        Part("the encoder", language.encoder, mixed),
        Part("the ResNet", vision.resnet, mixed),
        Part("the MobileNet", vision.mobile_net, mixed),
        *(Part("fused layers", language.library_layers, dtype) for dtype in ("fp32", mixed)),
        Part("Adam", optimizers.coupled_decay),
        *(Part("products", products.plain, dtype) for dtype in dtypes),
        *(Part(f"{name} products", _SPECIAL_PRODUCTS[name], is_optional=True) for name in special_products),
    ]
    return list(dict.fromkeys(parts))


def _mixed(dtypes: Sequence[str]) -> str:
    return next((dtype for dtype in ("bf16", "fp16") if dtype in dtypes), "fp32")
