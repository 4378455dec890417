"""Keeps JAX's compilation cache intact and within a size limit, without importing JAX."""

import os
import zlib
from pathlib import Path

_MAX_BYTES = 10**9
# A marker file, whose modification time is that of the newest checked entry.
_CHECKED = ".checked"
# JAX compresses with Zstandard where Python has it, and otherwise with zlib.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZLIB_MAGIC = b"\x78"


def delete_broken(folder: Path) -> None:
    """Deletes the entries truncated by a full disk or a kill, which JAX never replaces."""
    mark = folder / _CHECKED
    checked = mark.stat().st_mtime_ns if mark.exists() else 0
    newest = checked
    for path in folder.glob("*-cache"):
        status = path.stat()
        if status.st_size == 0 or (status.st_mtime_ns > checked and _is_cut(path.read_bytes())):
            path.unlink(missing_ok=True)
        else:
            newest = max(newest, status.st_mtime_ns)
    if newest > checked:
        mark.touch()
        os.utime(mark, ns=(newest, newest))


def trim(folder: Path) -> None:
    """Deletes the least recently used files beyond the size limit.

    JAX's own limit reads the whole folder at each write, and building a simulator makes hundreds.
    """
    files = [(path, path.stat()) for path in folder.rglob("*") if path.is_file()]
    files.sort(key=lambda file: file[1].st_atime, reverse=True)
    total = 0
    for path, status in files:
        total += status.st_size
        if total > _MAX_BYTES and path.name != _CHECKED:
            path.unlink(missing_ok=True)


def _is_cut(entry: bytes) -> bool:
    if entry.startswith(_ZLIB_MAGIC):
        try:
            zlib.decompress(entry)
        except zlib.error:
            return True
        return False
    if entry.startswith(_ZSTD_MAGIC):
        return _zstd_end(entry) > len(entry)
    # A power cut can leave zeros. Any other format is left to JAX.
    return _ZSTD_MAGIC.startswith(entry) or not any(entry[: len(_ZSTD_MAGIC)])


def _zstd_end(entry: bytes) -> int:
    """Where a Zstandard frame ends, by its headers (RFC 8878, section 3.1.1)."""
    flags = int.from_bytes(entry[4:5], "little")
    is_one_segment = flags >> 5 & 1
    of_window = 1 - is_one_segment
    of_dictionary = (0, 1, 2, 4)[flags & 3]
    of_content_size = (is_one_segment, 2, 4, 8)[flags >> 6]
    end = 5 + of_window + of_dictionary + of_content_size
    is_last = False
    while not is_last and end <= len(entry):
        header = int.from_bytes(entry[end : end + 3], "little")
        is_last = bool(header & 1)
        repeats_one_byte = header >> 1 & 3 == 1
        end += 3 + (1 if repeats_one_byte else header >> 3)
    has_checksum = flags >> 2 & 1
    return end + 4 * has_checksum
