"""The file: strict JSON with a format name, a version and a checksum, replaced atomically."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

FORMAT, VERSION = "ebjax", 2


def checksum(content: Any) -> str:
    """Of a canonical text, so that a change of layout or line endings does no harm."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def damaged(path: Any, cause: Any) -> ValueError:
    return ValueError(f"path: {os.fspath(path)!r} is damaged: {cause}")


def write(path: Any, content: Any) -> None:
    whole = {"format": FORMAT, "version": VERSION, "sha256": checksum(content), "content": content}
    target = Path(path).resolve()  # A link keeps pointing at the new file.
    if target.exists() and not target.is_file():
        raise ValueError(f"path: {os.fspath(path)!r} is not a regular file")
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


def read(path: Any) -> tuple[int, Any]:
    """The format's version and the content."""
    raw = Path(path).read_bytes()
    foreign = ValueError(f"path: {os.fspath(path)!r} is damaged, or not a file from ebjax.save")
    try:
        whole = json.loads(raw)
    except (ValueError, RecursionError) as error:
        ours = FORMAT.encode() in raw[:64]
        raise (
            damaged(path, f"it is cut short or not JSON ({error})") if ours else foreign
        ) from None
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
        intact = whole["sha256"] == checksum(whole["content"])
    except (KeyError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise damaged(path, "its content does not match its checksum")
    return version, whole["content"]
