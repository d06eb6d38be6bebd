"""A tiny model learns, through torch's real autograd and optimizer."""

from pytest_accelsmoke.checks import perceptron
from pytest_accelsmoke.checks.spec import WrongValues, check
from pytest_accelsmoke.checks.target import Target

POSITION = 30
_SGD_STEPS = 4


@check("forward")
def test_forward_pass_agrees_with_the_host(device: Target) -> None:
    weights, (inputs, _) = perceptron.initial_weights(), perceptron.samples()
    outputs = perceptron.build(device, weights)(device.put(inputs, "fp32"))
    _, expected = perceptron.forward(weights, inputs)
    device.expect_close("the model's output", outputs, expected, perceptron.tolerance(device))


@check("backward")
def test_gradients_agree_with_those_derived_by_hand(device: Target) -> None:
    weights, (inputs, targets) = perceptron.initial_weights(), perceptron.samples()
    model = perceptron.build(device, weights)
    perceptron.loss(model(device.put(inputs, "fp32")), device.put(targets, "fp32")).backward()
    perceptron.expect_gradients(model, [device] * 4, perceptron.gradients(weights, inputs, targets))


@check("sgd-step")
def test_sgd_moves_the_weights_and_lowers_the_loss(device: Target) -> None:
    import torch

    weights, batch = perceptron.initial_weights(), perceptron.samples()
    model = perceptron.build(device, weights)
    optimizer = torch.optim.SGD(model.parameters(), perceptron.LEARNING_RATE, momentum=perceptron.MOMENTUM)
    inputs, targets = (device.put(part, "fp32") for part in batch)
    losses = []
    for number in range(1, _SGD_STEPS + 1):
        device.step(f"step {number}")
        optimizer.zero_grad()
        loss = perceptron.loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(float(device.fetch(loss)))

    reached = [device.fetch(parameter) for parameter in model.parameters()]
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
