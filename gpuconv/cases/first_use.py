"""The `first-use` set, which wgmma must pass on a model of GPU before the planner chooses it."""

from functools import partial
from typing import Any

from gpuconv.cases import building
from gpuconv.cases.building import FUSED, in_set

# A case stands for one kernel, so it runs only in the dtypes that reach it.
layer = partial(building.layer, only_dtypes=("float16", "bfloat16", "float32-fast"))
wgrad = partial(building.layer, operation="grad_weight", only_dtypes=("float16", "bfloat16"))
bf16x6 = partial(building.layer, only_dtypes=("float32",))

NCHW: dict[str, Any] = {"x_view": "dense", "out_view": "dense"}
KCRS: dict[str, Any] = {"w_view": "dense"}

# Each is one more kernel to compile while the user waits. Between them they have im2col and tiled
# loads, planes, both ways to store, one to three cooperative consumers, ping-pong, ragged tiles,
# split-K and a transposed filter. Most also run on halo patches, with both loaders, both orders of
# the filter and a split.
FIRST_USE = in_set(
    "first-use",
    "classes",
    [
        layer("pointwise", (2, 136, 23, 23), (184, 136, 1, 1), **FUSED),
        layer("planes", (2, 72, 9, 8), (136, 72, 1, 1), **NCHW),
        layer("strided", (2, 40, 37, 16), (56, 40, 3, 3), (2, 1), 1, **NCHW, sm_count=1),
        layer(
            "split",
            (1, 120, 9, 10),
            (232, 120, 3, 3),
            padding=1,
            operation="grad_input",
            w_view="channels_last",
            sm_count=36,
        ),
        # A race in the pipeline may show only when all SMs are busy, with several tiles each.
        layer("every-sm", (2, 80, 14, 14), (256, 80, 3, 3), 1, 1, **KCRS, is_batch_per_sm=True),
        # Its two best plans are a cluster that adds its splits up, and one with partial sums.
        wgrad("wgrad", (8, 72, 20, 16), (120, 72, 3, 3), padding=1, sm_count=60),
        bf16x6("float32", (1, 16, 15, 8), (120, 16, 3, 3), padding=1, is_batch_per_sm=True),
    ],
)
