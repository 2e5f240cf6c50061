"""Files that are never seen half-written, and JSON that any parser accepts."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4


def write_files(contents: Mapping[Path, str]) -> None:
    """Write every file beside its place, and only then move them all in."""
    staged = {path: path.with_name(f".{uuid4().hex}.tmp") for path in contents}
    try:
        for path, temporary in staged.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_text(contents[path], "utf-8", errors="replace", newline="\n")
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in filter(Path.exists, staged.values()):
            temporary.unlink()


def read_json(path: Path) -> Any:
    """Raises ValueError, naming the file, for anything that is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None


def to_json(document: Any) -> str:
    """Strict JSON: a number that is not finite becomes "nan", "inf" or "-inf"."""
    # Actions takes `##[` anywhere in a printed line as a command.
    return json.dumps(_finite(document), indent=2).replace("##[", "##\\u005b") + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
