"""Atomic writing: a failure or an interruption leaves every path as it was."""

import errno
import os
import secrets
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from causalgraph.errors import CausalGraphError


def save(texts: Mapping[Path, str], overwrite: bool = True) -> None:
    """Write every text beside its path, and only then move them all into place.

    A file that is replaced keeps its permissions, and a symbolic link keeps pointing at it.
    """
    try:
        with ExitStack() as undo:
            moves = {}
            for path, text in texts.items():
                content = encoded(text)
                _make_folder(path.parent, undo)
                if not overwrite:
                    path.touch(exist_ok=False)
                    undo.callback(_remove, path)
                if path.is_dir():
                    raise OSError(errno.EISDIR, "It is a folder")
                if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
                    path.write_bytes(content)
                else:
                    target = Path(os.path.realpath(path))
                    moves[path] = _write_draft(target, content, undo), target
            for path in moves:
                os.replace(*moves[path])
            undo.pop_all()
    except (OSError, ValueError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise CausalGraphError(
            f"Cannot write {path}: {getattr(error, 'strerror', error)}. "
            f"{'Free some space, or choose' if full else 'Choose'} another place"
            f"{'' if overwrite else ' with --out'}."
        ) from None


def encoded(text: str) -> bytes:
    """The bytes that `save` writes for a text."""
    return text.encode(errors="backslashreplace")


def _make_folder(folder: Path, undo: ExitStack) -> None:
    for each in [*reversed(folder.parents), folder]:
        if not each.exists():
            each.mkdir(exist_ok=True)
            undo.callback(_remove, each)


def _write_draft(target: Path, content: bytes, undo: ExitStack) -> Path:
    """A complete file beside `target`, which nobody can read who cannot read `target`."""
    draft = target.parent / f".{secrets.token_hex(8)}.tmp"
    earlier = target.stat() if target.exists() else None
    undo.callback(_remove, draft)
    draft.touch(0o600 if earlier else 0o666, exist_ok=False)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if earlier and os.name == "posix":
        # Anyone may keep a group of their own, but only root may keep another owner.
        for owner in (-1, earlier.st_uid):
            with suppress(OSError):
                os.chown(draft, owner, earlier.st_gid)
        with suppress(PermissionError):  # some file systems have no modes
            draft.chmod(stat.S_IMODE(earlier.st_mode))
    return draft


def _remove(path: Path) -> None:
    with suppress(OSError):
        (os.rmdir if path.is_dir() else os.unlink)(path)
