"""Programs that were written against a release of the extras keep working."""

import gpuconv
from tests import released


def test_no_function_or_argument_is_lost():
    released.assert_still_offers(gpuconv.torch, released.ON_TENSORS | {"convert": "model"})
    released.assert_still_offers(gpuconv.dask, {"conv{rank}d": released.FORWARD})
    released.assert_still_offers(gpuconv.onnx, {"run_node": "node, inputs"})
