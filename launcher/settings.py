"""Reads `{secret: NAME}` and `{var: NAME}` from the environment, and keeps secrets out of files."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from perfmatrix.cluster import Lookup, Setting
from perfmatrix.errors import InputError, Problem
from perfmatrix.plan import Case

# Masking anything shorter would garble a log, and hide nothing.
MIN_SECRET_BYTES = 4
# One of these in any path fails the upload of the whole artifact.
_NOT_IN_ARTIFACTS = re.compile(r'[":<>|*?\r\n]')


def require_settings(cases: Iterable[Case]) -> None:
    require(lookup for case in cases for lookup in case.lookups())


def require(lookups: Iterable[Lookup]) -> None:
    """Actions passes a secret that does not exist as an empty string, so empty means unset."""
    problems = [
        Problem(
            f"the {lookup.kind} {lookup.name} is not set",
            "unset",
            lookup.place,
            f"export {lookup.name} here; in Actions, add it to the repository's {lookup.kind}s",
        )
        for lookup in lookups
        if not os.environ.get(lookup.name)
    ]
    if problems:
        raise InputError(*problems)


def resolve(setting: Setting) -> str:
    """A lookup that is not set stands for itself, which only a dry run ever shows."""
    if isinstance(setting, Lookup):
        return os.environ.get(setting.name) or f"<{setting.name}>"
    return setting


def is_secret(setting: Setting | None) -> bool:
    return isinstance(setting, Lookup) and setting.kind == "secret"


class Redactor:
    def __init__(self, case: Case) -> None:
        # Line by line, since logs are redacted line by line and a key has many.
        values = (os.fsencode(resolve(one)) for one in case.lookups() if is_secret(one))
        lines = {line.strip() for value in values for line in value.splitlines()}
        secrets = sorted((line for line in lines if len(line) >= MIN_SECRET_BYTES), key=len)
        self._pattern = re.compile(b"|".join(map(re.escape, secrets[::-1]))) if secrets else None
        self.longest = len(secrets[-1]) if secrets else 0

    def data(self, data: bytes) -> bytes:
        return self._pattern.sub(b"***", data) if self._pattern else data

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode(errors="replace")

    def clean_folder(self, folder: Path) -> None:
        """Leaves what can be uploaded: plain files, with no secret in them."""
        for parent, folders, names in os.walk(folder, topdown=False):
            for path in (Path(parent, name) for name in (*folders, *names)):
                if path.is_symlink() or not (path.is_dir() or path.is_file()):
                    path.unlink()
                    continue
                if path.is_file() and self._pattern and path.stat().st_size:
                    _mask(path, self._pattern)
                if _NOT_IN_ARTIFACTS.search(path.name):
                    name = _NOT_IN_ARTIFACTS.sub(lambda found: quote(found[0]), path.name)
                    path.rename(path.with_name(name))


def _mask(path: Path, pattern: re.Pattern[bytes]) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        spans = [found.span() for found in pattern.finditer(data)]
    if spans:
        path.chmod(0o600)
        with path.open("r+b") as masked:
            for start, end in spans:
                masked.seek(start)
                masked.write(b"*" * (end - start))
