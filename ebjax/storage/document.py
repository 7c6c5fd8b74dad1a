"""The file: strict JSON with a format name, a version and a checksum, replaced atomically."""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any, BinaryIO

FORMAT, VERSION = "ebjax", 2
# All keys but `content` are short, so in any order the name is this near to an end of the file.
_END_BYTES, _NAME = 4096, re.compile(rb'"format"\s*:\s*"ebjax"')


def checksum(content: Any, version: int = VERSION) -> str:
    """Of a canonical text, so that a change of layout or line endings does no harm.

    Many JSON tools drop the sign of a zero, which version 1 counted.
    """
    text = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    if version > 1:
        text = re.sub(r"(?<=[\[,])-0\.0(?=[\],])", "0.0", text)
    return hashlib.sha256(text.encode()).hexdigest()


def damaged(path: Any, cause: Any) -> ValueError:
    return ValueError(f"path: {os.fspath(path)!r} is damaged: {cause}")


def write(path: Any, content: Any) -> None:
    whole = {"format": FORMAT, "version": VERSION, "sha256": checksum(content), "content": content}
    target = Path(path).resolve()  # A link keeps pointing at the new file.
    if target.exists() and not target.is_file():
        raise ValueError(f"path: {os.fspath(path)!r} is not a regular file")
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        # Renaming needs only the folder's permission.
        raise PermissionError(errno.EACCES, "the file is read-only", os.fspath(path))
    target.parent.stat()  # A missing folder is reported by its own name.
    temporary = target.with_name(f".ebjax-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(json.dumps(whole, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _number(text: str) -> int | float:
    """JSON has one type of number, and a tool may write 1.0 as 1 or the reverse."""
    if text.lstrip("-").isdigit() and text != "-0":
        return int(text)
    value = float(text)
    return int(value) if value.is_integer() and str(value) != "-0.0" else value


def _with_floats(node: dict[str, Any]) -> dict[str, Any]:
    values = node.get("values")
    if str(node.get("dtype")).startswith("float") and type(values) is list:
        node["values"] = [float(value) if type(value) is int else value for value in values]
    return node


def _is_ours(file: BinaryIO) -> bool:
    start = file.read(_END_BYTES)
    file.seek(max(file.seek(0, os.SEEK_END) - _END_BYTES, 0))
    ends = start + file.read(_END_BYTES)
    file.seek(0)
    return _NAME.search(ends.replace(b"\0", b"")) is not None  # UTF-16 adds the zeros.


def read(path: Any) -> tuple[int, Any]:
    """The format's version and the content."""
    foreign = ValueError(f"path: {os.fspath(path)!r} is damaged, or not a file from ebjax.save")
    with open(path, "rb") as file:
        if not _is_ours(file):
            raise foreign
        try:
            whole = json.load(
                file, parse_int=_number, parse_float=_number, object_hook=_with_floats
            )
        except (ValueError, OverflowError, RecursionError) as error:
            raise damaged(path, f"it is cut short or not JSON ({error})") from None
    if not isinstance(whole, dict) or whole.get("format") != FORMAT:
        raise foreign
    version = whole.get("version")
    if type(version) is not int or version < 1:
        raise damaged(path, f"its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"path: {os.fspath(path)!r} has format version {version}, which is newer than the "
            f"version {VERSION} that this ebjax reads; upgrade ebjax"
        )
    try:
        intact = whole["sha256"] == checksum(whole["content"], version)
    except (KeyError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise damaged(path, "its content does not match its checksum")
    return version, whole["content"]
