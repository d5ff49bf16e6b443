"""Classify a photograph with ResNet-18: on the GPU, or else on the emulator."""

import contextlib
import sys

import numpy as np

import gpuconv
from gpuconv import nn

try:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from skimage import data, transform
except ModuleNotFoundError as error:
    sys.exit(f'{error}. Run `pip install ".[examples]"` in the clone of gpuconv.')
try:
    import cupy
except ImportError:
    cupy = None

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
SIDE = 224


def load_weights():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_photograph():
    """The middle of scikit-image's cat, as a batch of one with its channels last."""
    cat = data.chelsea()
    height, width, _ = cat.shape
    left = (width - height) // 2
    square = transform.resize(cat[:, left : left + height], (SIDE, SIDE), order=3)
    return ((square - MEAN) / DEVIATION)[None].astype(np.float32)


def resnet18(weights, xp, dtype):
    """A function from images to logits. `xp` is NumPy or CuPy, and holds `weights`."""

    def conv(name, norm, **options):
        weight = weights[f"{name}.weight"]
        keys = ("running_mean", "running_var", "weight", "bias")
        batch_norm = nn.BatchNorm(*(weights[f"{norm}.{key}"] for key in keys))
        options |= {"padding": weight.shape[-1] // 2, "layout": "NHWC", "dtype": dtype}
        return nn.Conv2d.from_arrays(weight, batch_norm=batch_norm, **options)

    def block(name):
        halves = f"{name}.downsample.0.weight" in weights
        first = conv(f"{name}.conv1", f"{name}.bn1", stride=2 if halves else 1, activation="relu")
        second = conv(f"{name}.conv2", f"{name}.bn2", activation="relu")
        skip = conv(f"{name}.downsample.0", f"{name}.downsample.1", stride=2) if halves else None
        return lambda x: second(first(x), residual=skip(x) if skip else x)

    def max_pool(x):
        _, height, width, _ = x.shape
        x = xp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))  # after a ReLU, zeros never win
        taps = [x[:, r : r + height : 2, s : s + width : 2] for r in range(3) for s in range(3)]
        return xp.stack(taps).max(axis=0)

    def classifier(x):
        features = x.mean(axis=(1, 2), dtype=np.float32)
        return (features[:, None] * weights["fc.weight"]).sum(axis=2) + weights["fc.bias"]

    return nn.Sequential(
        lambda x: x.astype(dtype),
        conv("conv1", "bn1", stride=2, activation="relu"),
        max_pool,
        *(block(f"layer{stage}.{number}") for stage in (1, 2, 3, 4) for number in (0, 1)),
        classifier,
    )


def classify(images, weights, xp, dtype=np.float16):
    network = resnet18({name: xp.asarray(each) for name, each in weights.items()}, xp, dtype)
    logits = network(xp.asarray(images))
    return logits if xp is np else logits.get()


def main():
    xp = cupy if cupy and cupy.cuda.is_available() else np
    print("No GPU: running on the emulator." if xp is np else "On the GPU.", flush=True)
    with gpuconv.emulate() if xp is np else contextlib.nullcontext():
        (logits,) = classify(load_photograph(), load_weights(), xp)
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"ImageNet class {index}: {odds[index] / odds.sum():.1%}")
    print("Classes 281 to 285 are the house cats.")


if __name__ == "__main__":
    main()
