"""Writes a file in one step, and never over one that is somebody else's."""

import os
import stat
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]
# How our exports begin. A PyTorch snapshot has to be read to its end, where ours has its mark.
PAGE_START = '<!doctype html><html lang="en"><meta charset="utf-8"><title>memexplorer</title>'
TABLE_COLUMNS = "cell name space file line source peak_bytes net_bytes allocated_bytes count"
_STARTS = (PAGE_START.encode(), ",".join(TABLE_COLUMNS.split()).encode("utf-8-sig") + b"\r\n")
_SNAPSHOT_START = b"}\x94(\x8c\x08segments"
_NO_SETTINGS = b"\x8c\x12allocator_settings\x94}\x94\x8c\x14external_annotations"


def expanded(path: PathLike) -> Path:
    """The path with `~` replaced by a home folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is needed, not {type(path).__name__}")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise FileNotFoundError(f"{Path(path).parts[0]!r} is no user's home folder") from None


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
        if start.startswith(b"\x80\x04") and start[11:].startswith(_SNAPSHOT_START):
            file.seek(max(path.stat().st_size - (1 << 20), 0))
            return _NO_SETTINGS in file.read()  # PyTorch's own has settings there
    if start.startswith(b"PK"):
        with suppress(Exception), zipfile.ZipFile(path) as zipped:
            return zipped.open("record.json").read(32).startswith(b'{"format": "memexplorer"')
    return not start or start.startswith(_STARTS)


class NotOursError(FileExistsError):
    """The file exists, and is neither empty nor a recording or export of ours."""

    def __init__(self, path: PathLike) -> None:
        self.cause = f"{str(path)!r} exists, and memexplorer did not write it"
        super().__init__(f"{self.cause}; choose another name, or pass overwrite=True")

    @property
    def on_a_command_line(self) -> str:
        return f"{self.cause}; choose another name, or add --force"


def checked(path: PathLike, *, overwrite: bool) -> Path:
    """The absolute path, if we may write there."""
    target = expanded(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {str(target.parent)!r} does not exist")
    if (target.exists() and not target.is_file()) or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"{str(path)!r} is not a file")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"the folder {str(target.parent)!r} cannot be written to")
    if target.exists() and not overwrite and not _is_ours(target):
        raise NotOursError(path)
    return target


def _inherit(path: Path, target: Path) -> None:
    """Give a file the old one's owner, access list and mode, as far as the system allows."""
    old = target.stat()
    if hasattr(os, "chown"):
        for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, user, group)
    with suppress(OSError, AttributeError):  # only Linux has these
        for name in os.listxattr(target):
            with suppress(OSError):
                os.setxattr(path, name, os.getxattr(target, name))
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))


def write(path: PathLike, fill: Callable[[IO[bytes]], object], *, overwrite: bool) -> None:
    """Write a file through `fill`, keeping an earlier file's owner and mode.

    A failure leaves the earlier file as it was.
    """
    target = checked(path, overwrite=overwrite)
    partial = target.with_name(f".memexplorer-{os.urandom(6).hex()}")
    try:
        old = target.stat() if target.exists() else None
        mode = stat.S_IMODE(old.st_mode) if old else 0o666  # nobody new may open it meanwhile
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _inherit(partial, target)
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
