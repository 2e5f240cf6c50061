"""Finds what would make a job fail on a cluster, without starting one."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from perfmatrix.cluster import Slurm
from perfmatrix.launcher.backend import Check
from perfmatrix.launcher.settings import resolve
from perfmatrix.launcher.shell import ClusterError, Deadline, Shell
from perfmatrix.launcher.slurm.scheduler import Scheduler
from perfmatrix.launcher.slurm.script import allocation, options
from perfmatrix.plan import Case
from perfmatrix.units import count, format_duration, parse_duration

_TOOLS = "sbatch srun squeue scancel sinfo scontrol tar find"


def examine(
    shell: Shell, scheduler: Scheduler, slurm: Slurm, cases: Sequence[Case]
) -> Iterator[Check]:
    doctor = _Doctor(shell, scheduler, slurm, cases)
    # Nothing else can work without these two.
    for name, probe in (("connection", doctor.connection), ("tools", doctor.tools)):
        yield (check := _check(name, probe))
        if not check.ok:
            return
    yield _check("folder", doctor.folder)
    yield _check("accounting", doctor.accounting)
    if any(case.image for case in cases):
        yield _check("pyxis", doctor.pyxis)
    yield (check := _check("partition", doctor.partition))
    if check.ok:
        yield _check("allocations", doctor.allocations)


def _check(name: str, probe: Callable[[Deadline], str]) -> Check:
    try:
        return Check(name, True, probe(Deadline.after(60)))
    except ClusterError as error:
        return Check(name, False, error.detail)


class _Doctor:
    def __init__(
        self, shell: Shell, scheduler: Scheduler, slurm: Slurm, cases: Sequence[Case]
    ) -> None:
        self._shell, self._scheduler, self._slurm, self._cases = shell, scheduler, slurm, cases

    def connection(self, deadline: Deadline) -> str:
        return f"logged in to {self._shell.run('uname -n', deadline).text.strip()}"

    def tools(self, deadline: Deadline) -> str:
        absent = f'for tool in {_TOOLS}; do command -v "$tool" >/dev/null || echo "$tool"; done'
        if missing := self._shell.run(absent, deadline).text.split():
            raise ClusterError("scheduler", f"not on the PATH of a command: {' '.join(missing)}")
        return self._scheduler.ask(["sbatch", "--version"], deadline).strip()

    def folder(self, deadline: Deadline) -> str:
        path = shlex.quote(self._slurm.workdir)
        command = f'mkdir -p {path} && cd {path} && rm "$(mktemp -p .)" && df -Ph . | tail -n 1'
        if (answer := self._shell.run(command, deadline)).code:
            raise ClusterError("disk", f"cannot write to {self._slurm.workdir}: {answer.error}")
        return f"{self._slurm.workdir} is writable, with {answer.text.split()[3]} free"

    def accounting(self, deadline: Deadline) -> str:
        if self._shell.run("sacct -n --jobs=1", deadline).code:
            return "none; a job's own record of its end is used once squeue forgets it"
        return "sacct answers"

    def pyxis(self, deadline: Deadline) -> str:
        if "--container-image" not in self._shell.run("srun --help", deadline).text:
            raise ClusterError(
                "container", "srun has no --container-image, and a suite has an image"
            )
        return "srun takes --container-image"

    def partition(self, deadline: Deadline) -> str:
        name = resolve(self._slurm.partition) if self._slurm.partition else None
        nodes = self._scheduler.nodes(name, deadline)
        usable, needed = sum(node.usable for node in nodes), max(c.shape.nodes for c in self._cases)
        where = name or "the default partition"
        if not nodes:
            raise ClusterError("scheduler", f"{where} does not exist, or has no nodes")
        if usable < needed:
            detail = f"{where} has {count(usable, 'usable node')}, and a case needs {needed}"
            raise ClusterError("scheduler", detail)
        # sbatch --test-only lets a job past the partition's time limit.
        printed = self._scheduler.ask(["sinfo", "--noheader", "--format=%P %l"], deadline)
        row = rf"^{re.escape(name)}\*?" if name else r"^\S+\*"
        longest = max(case.limits.time_s for case in self._cases)
        if limit := re.search(rf"{row} ([\d:-]+)$", printed, re.MULTILINE):
            allowed = parse_duration("0:" * (2 - limit[1].count(":")) + limit[1].zfill(5))
            if longest > allowed:
                times = map(format_duration, (allowed, longest))
                raise ClusterError(
                    "scheduler", "{} allows {}, and a case asks {}".format(where, *times)
                )
        return f"{where} has {count(usable, 'usable node')}"

    def allocations(self, deadline: Deadline) -> str:
        requests = {tuple(allocation(case, self._slurm)): case for case in reversed(self._cases)}
        for request, case in requests.items():
            argv = [
                "sbatch",
                "--test-only",
                *request,
                *options(self._slurm.sbatch_args),
                "--wrap=true",
            ]
            try:
                self._scheduler.ask(argv, deadline)
            except ClusterError as error:
                raise ClusterError("scheduler", f"{case.id}: {error.detail}") from None
        return f"sbatch accepts {count(len(requests), 'kind')} of job"
