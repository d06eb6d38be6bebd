"""Release 0.1.0 recorded this script as `format1`, with `accelsmoke precision run --tensors`."""

import torch

layer = torch.nn.Linear(3, 2, bias=False, device="meta")
layer.weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3) / 7)
layer(torch.ones(4, 3)).square().sum().backward()
torch.optim.SGD(layer.parameters(), lr=0.1).step()
