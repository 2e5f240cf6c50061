"""A case's log: written as it arrives, with secrets masked."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from perfmatrix.launcher.redact import Redactor

# A line that never ends is written out in parts of about this size.
MAX_PENDING_BYTES = 1 << 20


class Log:
    def __init__(self, path: Path, redactor: Redactor, echo: Callable[[str], None]) -> None:
        self._path, self._redactor, self._echo = path, redactor, echo
        self._pending: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self._last_output = time.monotonic()
        path.touch()

    def write(self, data: bytes, stream: int = 0) -> None:
        """Holds back the end of a line, so that neither ranks nor reads can split a secret."""
        if not data:
            return
        with self._lock:
            self._last_output = time.monotonic()
            data = self._pending.get(stream, b"") + data
            cut = data.rfind(b"\n") + 1
            if len(data) - cut > MAX_PENDING_BYTES:
                data = self._redactor.data(data)
                cut = max(len(data) - self._redactor.longest, 0)
            self._pending[stream] = data[cut:]
            self._append(data[:cut])

    def note(self, message: str) -> None:
        with self._lock:
            self._append(f"perfmatrix: {message}\n".encode(errors="replace"))

    def flush(self) -> None:
        with self._lock:
            while self._pending:
                _, rest = self._pending.popitem()
                self._append(rest and rest + b"\n")

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_output

    def _append(self, data: bytes) -> None:
        if data := self._redactor.data(data):
            with self._path.open("ab") as file:
                file.write(data)
            self._echo(data.decode(errors="replace"))
