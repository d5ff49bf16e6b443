"""Lets the stand-in driver emulate CuPy's own kernels, which it otherwise refuses."""

import contextlib
import itertools
import os
from unittest import mock


@contextlib.contextmanager
def cupy_s_kernels(machine):
    if machine.state is None:
        yield
        return
    from cupy_backends.cuda.libs import nvrtc

    cupy = machine.cupy
    program = cupy.cuda.compiler._NVRTCProgram
    compile_it = program.compile

    def compile_and_record(self, *arguments, **options):
        image, names = compile_it(self, *arguments, **options)
        machine.state.ptx_of_cubin[image] = nvrtc.getPTX(self.ptr).decode()
        return image, names

    # CUB's kernels come compiled, and so have no PTX. Nor has what CuPy finds in its disk cache.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    with (
        mock.patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1"),
        mock.patch.object(program, "compile", compile_and_record),
        # The stand-in would skip a repeated launch, as it sees no pointer inside CuPy's arguments.
        mock.patch.object(machine.state.memory, "fingerprint", side_effect=itertools.count()),
    ):
        yield
        machine.state.gpu.finish()
