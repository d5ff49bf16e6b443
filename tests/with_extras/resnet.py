"""What examples/classify.py is held to."""

import torch
from torch.nn import functional


def resnet18_in_pytorch(images, weights):
    """In float64, and with no batch norm folded."""
    weights = {name: torch.tensor(each, dtype=torch.float64) for name, each in weights.items()}

    def conv(x, name, norm, stride, padding):
        x = functional.conv2d(x, weights[f"{name}.weight"], None, stride, padding)
        keys = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{key}"] for key in keys))

    x = torch.tensor(images, dtype=torch.float64).permute(0, 3, 1, 2)
    x = functional.max_pool2d(conv(x, "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for stage in (1, 2, 3, 4):
        for number in (0, 1):
            name, stride = f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1
            y = conv(x, f"{name}.conv1", f"{name}.bn1", stride, 1).relu()
            if stride == 2:
                x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2, 0)
            x = (conv(y, f"{name}.conv2", f"{name}.bn2", 1, 1) + x).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()
