"""What a case leaves behind: its folder, and the status file that says how it ended."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from perfmatrix.files import read_json, to_json, write_files
from perfmatrix.plan import Size

VERSION = 1
STATUS_SUFFIX = "-status.json"


@dataclass(frozen=True, slots=True)
class CaseFolder:
    """`<prefix>-<run id>-<case>/`, which is also the case's artifact."""

    path: Path
    name: str

    @property
    def log(self) -> Path:
        return self.path / f"{self.name}.log"

    @property
    def status(self) -> Path:
        return self.path / f"{self.name}{STATUS_SUFFIX}"

    @property
    def output(self) -> Path:
        return self.path / self.name

    def earlier(self, attempt: int) -> "CaseFolder":
        """Where the log and output of an attempt that was retried are kept."""
        return CaseFolder(self.path / f"{self.name}.attempts" / str(attempt), self.name)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at a case. States are Slurm's on every backend: COMPLETED, FAILED, TIMEOUT, ..."""

    state: str
    exit_code: int | None = None
    signal: int | None = None
    cause: str | None = None  # only where the backend knows better than any log
    detail: str = ""  # what the backend saw, such as "rank 3 exited with code 1"
    job_name: str | None = None  # unique, and on disk before anything is submitted
    job_id: str | None = None
    left_behind: bool = False  # the job or its folder may still be on the cluster
    nodes: tuple[str, ...] = ()
    suspect_nodes: tuple[str, ...] = ()  # where the failure began
    started_at: float | None = None  # when the program started, in seconds since the epoch
    queue_s: float | None = None
    pull_s: float | None = None
    wall_s: float | None = None
    device: str | None = None  # "gpu", or "cpu" where virtual devices were asked for
    hardware: str | None = None

    @property
    def ok(self) -> bool:
        # Slurm gives exit code 0 to jobs that timed out or were killed, so the state comes first.
        return self.state == "COMPLETED" and not (self.exit_code or self.signal or self.cause)


@dataclass(frozen=True, slots=True)
class Result:
    """A status file. One from a hand-written pipeline has a state, an exit code and no more."""

    attempts: tuple[Attempt, ...]
    case: str | None = None
    run_id: str | None = None
    run_attempt: int | None = None
    run_url: str | None = None
    commit: str | None = None
    cluster: str | None = None
    image: str | None = None
    workload: dict[str, Any] | None = None
    size: Size | None = None

    @property
    def final(self) -> Attempt:
        return self.attempts[-1]

    def write(self, path: Path) -> None:
        final = self.final
        code = 0 if final.ok else 128 + final.signal if final.signal else final.exit_code or 1
        head = {"version": VERSION, "state": final.state, "exitcode": str(code)}
        write_files({path: to_json(head | asdict(self))})

    @classmethod
    def read(cls, path: Path) -> "Result":
        """Raises ValueError, naming the file, if it cannot be understood."""
        document = read_json(path)
        try:
            if not isinstance(document, dict):
                raise ValueError("it is not a JSON object")
            document = {key.strip().lower(): value for key, value in document.items()}
            if float(document.get("version", VERSION)) > VERSION:
                raise ValueError(f"version {document['version']} needs a newer perfmatrix")
            if "attempts" not in document:
                return cls((_slurm_outcome(document),))
            result: Result = _restore(cls, document)
            if not result.attempts:
                raise ValueError("it lists no attempt")
            # A script may have changed the two keys it knows. A failure in either place stands.
            if result.final.ok and not (outcome := _slurm_outcome(document)).ok:
                result = replace(result, attempts=(*result.attempts[:-1], outcome))
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{path} is not a status file: {error}") from None
        return result


def _slurm_outcome(document: Mapping[str, Any]) -> Attempt:
    """`state` and `exitcode` as sacct prints them: `CANCELLED by 1001`, `OUT_OF_ME+`, `0:9`."""
    state = re.match(r"\s*([A-Za-z_]+)", str(document.get("state") or ""))
    if not state:
        raise ValueError("it has no state")
    text = str(document.get("exitcode", "")).strip()
    code = re.fullmatch(r"(-?\d+)(?:\.0*)?(?::(\d+))?", text)
    if not code and state[1].upper() == "COMPLETED":
        raise ValueError(f"its exitcode is '{text}', not a number")
    return Attempt(
        state=re.sub("^OUT_OF_ME$", "OUT_OF_MEMORY", state[1].upper()),
        exit_code=int(code[1]) if code else None,
        signal=int(code[2] or 0) or None if code else None,
    )


def _restore(kind: Any, value: Any) -> Any:
    """The inverse of `asdict`. Keys that a later release added are passed over."""
    if type(None) in get_args(kind):
        return None if value is None else _restore(get_args(kind)[0], value)
    if get_origin(kind) is tuple:
        return tuple(_restore(get_args(kind)[0], item) for item in value)
    if kind in (Result, Attempt, Size):
        hints = get_type_hints(kind)
        names = [one.name for one in fields(kind) if one.name in value]
        return kind(**{name: _restore(hints[name], value[name]) for name in names})
    if kind is float and not 0 <= float(value) < 1e11:
        raise ValueError(f"{value} is not a time in seconds")
    return kind(value)
