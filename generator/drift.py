"""Compares the workflows that manifests produce with those on disk, and makes them agree."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import unified_diff
from pathlib import Path

from perfmatrix.errors import InputError, Place, Problem
from perfmatrix.files import write_files
from perfmatrix.generator.manifest import load_plan
from perfmatrix.generator.workflow import HEADER, file_name, render
from perfmatrix.plan import Plan

WORKFLOWS = Path(".github/workflows")


@dataclass(frozen=True, slots=True)
class Drift:
    path: Path
    found: str | None
    wanted: str | None

    @property
    def kind(self) -> str:
        return "missing" if self.found is None else "orphaned" if self.wanted is None else "changed"

    def diff(self) -> str:
        name = os.path.relpath(self.path)
        lines = unified_diff(
            (self.found or "").splitlines(),
            (self.wanted or "").splitlines(),
            "/dev/null" if self.found is None else f"a/{name}",
            "/dev/null" if self.wanted is None else f"b/{name}",
            lineterm="",
        )
        return "\n".join(lines)


def repository_root(manifest: Path, out: Path | None = None) -> Path:
    """The folder that a workflow's paths start from. It need not be under git yet."""
    folder = manifest.parent.resolve()
    candidates = [one for one in (folder, *folder.parents) if (one / ".git").exists()]
    if out and out.resolve().parts[-2:] == WORKFLOWS.parts:
        candidates.insert(0, out.resolve().parents[1])
    return next(one for one in (*candidates, Path.cwd(), folder) if folder.is_relative_to(one))


def find_drift(plans: Sequence[Plan], root: Path, out: Path) -> list[Drift]:
    """Renders everything and writes nothing. Raises InputError if mending would lose a file."""
    problems: list[Problem] = []
    sources: dict[Path, str] = {}
    wanted: dict[Path, str | None] = {}
    for plan in plans:
        path = out / file_name(plan)
        manifest = plan.manifest.parent.resolve() / plan.manifest.name
        source = Path(os.path.relpath(manifest, root)).as_posix()
        if sources.setdefault(path, source) != source:
            problems.append(_taken(plan, path, f"{sources[path]} produces it too"))
        try:
            wanted[path] = render(plan, source)
        except InputError as error:
            problems += error.problems

    found = dict(_workflows(out))
    owners = {path: header[1] for path, text in found.items() if (header := HEADER.match(text))}
    for path, owner in owners.items():
        if path not in wanted and not _produces(root / owner, path):
            wanted[path] = None
    for plan in plans:
        path = out / file_name(plan)
        if path.exists() and path not in owners:
            problems.append(_taken(plan, path, "perfmatrix did not write the file that is there"))
        elif owners.get(path, sources[path]) != sources[path] and _produces(
            root / owners[path], path
        ):
            problems.append(_taken(plan, path, f"{owners[path]} produces it too"))
    if problems:
        raise InputError(*problems)
    drifts = (Drift(path, found.get(path), text) for path, text in sorted(wanted.items()))
    return [drift for drift in drifts if drift.found != drift.wanted]


def mend(drifts: Sequence[Drift]) -> None:
    write_files({drift.path: drift.wanted for drift in drifts if drift.wanted is not None})
    for drift in drifts:
        if drift.wanted is None:
            drift.path.unlink()


def _workflows(out: Path) -> Iterator[tuple[Path, str]]:
    # Only .yml: a generated file that was copied to another ending is no longer ours.
    for path in filter(Path.is_file, out.glob("*.yml")):
        yield path, path.read_text("utf-8-sig", errors="replace")


def _produces(manifest: Path, workflow: Path) -> bool:
    try:
        return file_name(load_plan(manifest)) == workflow.name
    except InputError:
        return manifest.exists()  # a manifest that is broken just now keeps its workflow


def _taken(plan: Plan, path: Path, reason: str) -> Problem:
    message = f"cannot write {os.path.relpath(path)}: {reason}"
    hint = "change this manifest's name, or move that file away"
    return Problem(message, "name-taken", Place(str(plan.manifest)), hint)
