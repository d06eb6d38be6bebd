"""A tiny model learns, through torch's real autograd and optimizer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import perceptron
from pytest_accelsmoke.checks.spec import WrongValues, check
from pytest_accelsmoke.checks.target import Target

if TYPE_CHECKING:
    from torch import Tensor, nn

POSITION = 30
_SGD_STEPS = 4


@check("forward")
def test_forward_pass_agrees_with_the_host(device: Target) -> None:
    _, expected = perceptron.forward(perceptron.initial_weights(), perceptron.samples()[0])
    device.expect_close("the model's output", _train(device, "forward").outputs, expected, perceptron.tolerance(device))


@check("backward")
def test_gradients_agree_with_those_derived_by_hand(device: Target) -> None:
    expected = perceptron.gradients(perceptron.initial_weights(), *perceptron.samples())
    perceptron.expect_gradients(_train(device, "backward").untrained, [device] * 4, expected)


@check("sgd-step")
def test_sgd_moves_the_weights_and_lowers_the_loss(device: Target) -> None:
    weights, batch = perceptron.initial_weights(), perceptron.samples()
    training = _train(device, "sgd-step")
    losses = [float(device.fetch(loss)) for loss in training.losses]
    reached = [device.fetch(parameter) for parameter in training.trained]
    perceptron.expect_moved(device, weights, reached, perceptron.trained(weights, [batch] * _SGD_STEPS))
    if not losses[-1] < losses[0]:
        raise WrongValues(f"the loss went from {losses[0]:.4g} to {losses[-1]:.4g}, expected it to fall")


@check("model-parallel", scope="peers")
def test_model_split_over_two_devices_trains(device: Target) -> None:
    second = device.peers[0]
    weights, (inputs, targets) = perceptron.initial_weights(), perceptron.samples()
    model = perceptron.build(device, weights, second)

    device.step(f"forward pass from {device.id} to {second.id}")
    outputs = model[2](model[:2](device.put(inputs, "fp32")).to(second.torch))
    _, expected = perceptron.forward(weights, inputs)
    what = f"the output of a model split with {second.id}"
    second.expect_close(what, outputs, expected, perceptron.tolerance(device))

    device.step(f"backward pass from {second.id} to {device.id}")
    outputs = model[2](model[:2](device.put(inputs, "fp32")).to(second.torch))
    perceptron.loss(outputs, second.put(targets, "fp32")).backward()
    perceptron.expect_gradients(model, [device, device, second, second], perceptron.gradients(weights, inputs, targets))
    device.seen.detail = f"with {second.id}"


@dataclass
class _Training:
    # The model at its first weights, and its outputs.
    untrained: nn.Module
    outputs: Tensor
    # The loss before each step of SGD, and the weights after the last.
    losses: list[Tensor] = field(default_factory=list)
    trained: list[Tensor] = field(default_factory=list)


def _train(device: Target, stage: str) -> _Training:
    """Do what the check of this name looks at. A lazy back end does it all, so that one graph serves the three."""
    import torch

    inputs, targets = (device.put(part, "fp32") for part in perceptron.samples())
    untrained = perceptron.build(device, perceptron.initial_weights())
    training = _Training(untrained, untrained(inputs))
    if stage == "backward" or device.traits.is_lazy:
        perceptron.loss(training.outputs, targets).backward()
    if stage == "sgd-step" or device.traits.is_lazy:
        model = perceptron.build(device, perceptron.initial_weights())
        optimizer = torch.optim.SGD(model.parameters(), perceptron.LEARNING_RATE, momentum=perceptron.MOMENTUM)

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = perceptron.loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            return loss

        training.losses = [device.compute(f"step {number}", step) for number in range(1, _SGD_STEPS + 1)]
        training.trained = list(model.parameters())
    device.synchronize()
    return training
