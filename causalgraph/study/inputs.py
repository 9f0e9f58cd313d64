"""The tables that a study file refers to: its data, and a network's ties."""

import hashlib
from dataclasses import replace
from pathlib import Path

from causalgraph.io import File, reading
from causalgraph.io.formats import parquet_files
from causalgraph.study.keys import built, named
from causalgraph.study.paths import locate


def data_file(folder: Path, value: object) -> File:
    """The file of `"data.csv"`, or of `{ path = "data.csv", decimal = "," }`."""
    path, options = named(value, "path")
    return replace(built(File, {"path": path, **options}, {"path": str}), path=locate(folder, path))


def fingerprint(file: File) -> dict[str, str | None]:
    """A file's name, options and SHA-256; for a folder, the hash of its parts' names and hashes."""
    root = file.location
    with reading(root):
        if root.is_dir():
            parts = (
                f"{_sha256(p)}  {p.relative_to(root).as_posix()}\n" for p in parquet_files(root)
            )
            digest = hashlib.sha256("".join(parts).encode()).hexdigest()
        else:
            digest = _sha256(root)
    options = {name: value for name, value in vars(file).items() if name != "path"}
    return {"name": root.name, "sha256": digest, **options}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
