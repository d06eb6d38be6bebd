"""Training steps of real models, built small from their configurations, and the operations that they dispatch."""

import time
from collections import Counter

import torch
import transformers
from torch import nn

from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.dispatch import OperationMode

VOCABULARY, BATCH, TOKENS = 512, 2, 64
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
TEXT = {**SIZES, "vocab_size": VOCABULARY}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}

LANGUAGE_MODELS = {
    "Llama": ("LlamaForCausalLM", GROUPED),
    "Qwen3": ("Qwen3ForCausalLM", GROUPED),
    "Gemma 2": ("Gemma2ForCausalLM", GROUPED),
    "Mixtral": ("MixtralForCausalLM", {**GROUPED, "num_local_experts": 4, "output_router_logits": True}),
    "GPT-2": ("GPT2LMHeadModel", {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY}),
    "BERT": ("BertForMaskedLM", TEXT),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 128, "d_ff": 256, "num_layers": 2, "vocab_size": VOCABULARY, "decoder_start_token_id": 0},
    ),
}
VISION_MODELS = {
    "ViT": ("ViTForImageClassification", {**SIZES, "image_size": 64}),
    "ResNet": ("ResNetForImageClassification", {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1]}),
    "ConvNeXt": ("ConvNextForImageClassification", {"hidden_sizes": [16, 32, 64, 128], "depths": [1, 1, 1, 1]}),
    "MobileNetV2": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.35, "image_size": 64}),
}
OPTIMIZERS = (
    lambda weights: torch.optim.AdamW(weights, foreach=True),
    lambda weights: torch.optim.AdamW(weights, fused=True),
    lambda weights: torch.optim.Adam(weights, foreach=False, weight_decay=0.01),
    lambda weights: torch.optim.Adam(weights, fused=True),
    lambda weights: torch.optim.SGD(weights, momentum=0.9, weight_decay=0.01, foreach=True),
)


def jobs():
    """Yield each model's name and a function that trains it for two steps, in fp32 and under autocast."""
    transformers.logging.set_verbosity_error()
    tokens = torch.randint(3, VOCABULARY, (BATCH, TOKENS))
    padded = torch.ones_like(tokens)
    padded[0, -5:] = 0
    text = {"input_ids": tokens, "labels": tokens, "attention_mask": padded}
    images = {"pixel_values": torch.randn(BATCH, 3, 64, 64), "labels": torch.tensor([0, 1])}
    for number, (name, (class_name, sizes)) in enumerate((LANGUAGE_MODELS | VISION_MODELS).items()):
        kind = getattr(transformers, class_name)
        model = kind(kind.config_class(**sizes)).train()
        optimizer = OPTIMIZERS[number % len(OPTIMIZERS)](model.parameters())
        batch = text if name in LANGUAGE_MODELS else images
        yield name, lambda model=model, optimizer=optimizer, batch=batch: train(model, optimizer, batch)


def train(model, optimizer, batch):
    for mixed in (False, True):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=mixed):
            loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()


class Census(OperationMode):
    """Adds up the seconds that each operator takes. Views and allocations compute nothing, and are left out."""

    def __init__(self):
        super().__init__()
        self.seconds = Counter()
        # Those that gave a floating-point value other than zero, and so can be a few percent off.
        self.scalable = set()

    def on_operation(self, operator, args, kwargs, execute):
        began = time.thread_time()
        result = execute()
        seconds = time.thread_time() - began
        value = first_result(operator, args, kwargs, result)
        if value is not None:
            self.seconds[operator.name] += seconds
            if operator.name not in self.scalable and (v := torch.as_tensor(value)).is_floating_point() and v.any():
                self.scalable.add(operator.name)
        return result


def first_result(operator, args, kwargs, result):
    """The first tensor or number that a call computed, or None if it computed nothing."""
    if operator.is_view or operator.allocates or operator.family == "tensor":
        return None
    call = Call(operator, args, kwargs)
    call.finish(result)
    return call.outputs[0] if call.outputs else result if operator.family == "item" else None


def census():
    """Each model's `Census`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    found = {}
    for name, job in jobs():
        with Census() as mode:
            job()
        found[name] = mode
    return found
