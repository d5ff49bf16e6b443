"""What can go wrong that is no fault of the arguments. Bad arguments raise built-in errors."""

OLDEST_CUDA_MAJOR = 12
NEWEST_CUDA_MAJOR = 13


class SetupError(RuntimeError):
    """Something that gpuconv needs is missing from this machine, or does not suit the rest."""


class CompileError(RuntimeError):
    """NVRTC rejected a kernel. The message holds its log."""


class EmulationError(RuntimeError):
    """An emulated kernel broke a rule. The message names the kernel, thread and source line."""


def install_command(driver_major: int | None) -> str:
    """How to get the CuPy and the NVRTC that suit a driver for this major version of CUDA."""
    if driver_major is None:
        return f"{install_command(NEWEST_CUDA_MAJOR)} (cuda12 if the driver is for CUDA 12)"
    major = min(max(driver_major, OLDEST_CUDA_MAJOR), NEWEST_CUDA_MAJOR)
    return f'`pip install ".[cuda{major}]"` in a clone of gpuconv'


def missing_extra(extra: str, error: ImportError) -> ImportError:
    return ImportError(
        f'gpuconv.{extra} could not import its library ({error}). Run `pip install ".[{extra}]"` '
        "in a clone of gpuconv"
    )
