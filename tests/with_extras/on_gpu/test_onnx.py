import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

import gpuconv
from tests.runtime.machine import operands


def test_gpu_arrays_stay_on_the_gpu(machine):
    x, w = operands()
    gpu_x, gpu_w = machine.upload(x, w)
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1, 0, 2, 1])
    (y,) = ReferenceEvaluator(node, new_ops=gpuconv.onnx.OPERATORS).run(
        None, {"x": gpu_x, "w": gpu_w}
    )
    machine.assert_result(y, x, w, padding=((1, 2), (0, 1)))
    np.testing.assert_array_equal(gpuconv.onnx.run_node(node, [gpu_x, gpu_w]).get(), y.get())
