"""GPU arrays of other libraries, seen as CuPy arrays without a copy."""

from typing import Any

from gpuconv.runtime.requirements import check_driver, import_cupy

# Values of DLDeviceType.
_CPU, _CUDA, _PINNED_HOST, _CUDA_MANAGED = 1, 2, 3, 13


def view_as_cupy(name: str, array: Any) -> Any:
    """A view that is safe to use on the current stream of the array's own GPU."""
    exports_dlpack = hasattr(type(array), "__dlpack_device__")
    memory_kind, reported_index = array.__dlpack_device__() if exports_dlpack else (None, None)
    if memory_kind not in (_CUDA, _CUDA_MANAGED):
        raise TypeError(_refusal(name, array, memory_kind))
    check_driver()
    cupy = import_cupy()
    try:
        view = _import_in_place(cupy, array)
    except (BufferError, TypeError) as error:
        raise TypeError(
            f"{name} must be an array that DLPack can share with CuPy; "
            f"got {_type_name(array)}, which could not be shared: {error}"
        ) from error

    # Managed memory may report GPU 0 wherever it lives, and CuPy then orders the wrong stream.
    if view.data.device_id != reported_index:
        with cupy.cuda.Device(reported_index):
            ready = cupy.cuda.get_current_stream().record()
        with view.device:
            cupy.cuda.get_current_stream().wait_event(ready)
    return view


def _import_in_place(cupy: Any, array: object) -> Any:
    try:
        return cupy.from_dlpack(array, copy=False)
    except TypeError:  # exporters from before DLPack 1.0 take no `copy`, and never make one
        return cupy.from_dlpack(array)


def _refusal(name: str, array: object, memory_kind: int | None) -> str:
    got = _type_name(array)
    if memory_kind in (_CPU, _PINNED_HOST):
        got += " in host memory"
    elif memory_kind is not None:
        got += f" on a device that is not a CUDA GPU (DLPack device type {int(memory_kind)})"
    advice = f"cupy.asarray({name}) makes a CuPy array"
    if name == "grad_y" and isinstance(array, tuple):  # a shape, in the wrong place
        advice = "A gradient takes (x_shape, w, grad_y) or (x, w_shape, grad_y), in that order"
    elif name == "bias" and isinstance(array, int | tuple):
        advice = "The third argument is the bias: pass stride and the other options by keyword"
    return (
        f"{name} must be a CuPy array, another CUDA array that supports DLPack, or a NumPy array "
        f"inside gpuconv.emulate; got {got}. {advice}"
    )


def _type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
