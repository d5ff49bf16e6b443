import os
import subprocess
import sys

from tests import REPOSITORY

STAND_IN = ("-m", "tests.runtime.standin", "--gpus", "sm_90")


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
