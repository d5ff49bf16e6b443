"""Writing a user's files so that none is ever seen, or left, half written."""

import errno
import os
import uuid
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """By one rename, so that a reader needs no lock and a crash leaves the old file."""
    path = Path(os.path.realpath(path))  # a link stays a link
    if is_special(path):
        raise OSError(errno.EINVAL, "it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_special(path: Path) -> bool:
    """A folder, a pipe or a device. A rename would put a plain file in the place of /dev/null."""
    return os.access(path, os.F_OK) and not path.is_file()


def can_write_in(folder: Path) -> bool:
    # The folder is made on first use, so what counts is the nearest one that exists.
    paths = (folder, *folder.absolute().parents)
    nearest = next(path for path in paths if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)
