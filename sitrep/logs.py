"""Reads a log of any size, in any state, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

from perfmatrix.text import printable

BLOCK_BYTES = 1 << 21


def blocks(path: Path) -> Iterator[bytes]:
    """Whole lines, except that a line of several megabytes comes in parts."""
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block + file.readline(BLOCK_BYTES)


def decode(data: bytes) -> str:
    return printable(data.decode("utf-8-sig", errors="replace"))


def last_lines(path: Path, count: int) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - (1 << 16), 0))
        return [line for line in decode(file.read()).split("\n") if line.strip()][-count:]
