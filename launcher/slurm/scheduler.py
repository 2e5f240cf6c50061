"""Asks Slurm about jobs and nodes, as seldom as will do."""

import re
import shlex
import threading
import time
from dataclasses import dataclass

from perfmatrix.launcher.shell import ClusterError, Deadline, Shell

# Every other state, familiar or not, may still change.
ENDED = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)
# Reasons for waiting that waiting will not remove.
HOPELESS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|DependencyNeverSatisfied|BadConstraints"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
)
_PASSING = re.compile(
    r"Socket timed out|Unable to contact slurm controller|temporarily unable|Zero Bytes"
    r"|Resource temporarily unavailable|Connection (refused|reset|timed out)|standby mode"
    r"|Communication connection failure|Unexpected message received|MaxSubmit"
)
_COMMAND_S = 60  # a controller that is down takes 18 s to say so


@dataclass(frozen=True, slots=True)
class QueuedJob:
    id: str
    state: str
    restarts: int
    reason: str
    name: str


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    state: str

    @property
    def lost(self) -> bool:
        return self.state.startswith(("down", "fail")) or self.state.endswith("*")

    @property
    def usable(self) -> bool:
        return not (self.lost or self.state.startswith(("drain", "inval", "maint")))


class Scheduler:
    """One for each cluster. All the jobs being followed share the answer to one `squeue`."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._asking = threading.Lock()
        self._asked_at = float("-inf")
        self._queue: list[QueuedJob] = []

    def ask(self, argv: list[str], deadline: Deadline) -> str:
        answer = self._shell.run(shlex.join(argv), deadline.within(_COMMAND_S))
        if answer.code:
            detail = answer.error or f"{argv[0]} exited with code {answer.code}"
            raise ClusterError("scheduler", detail, passing=bool(_PASSING.search(detail)))
        return answer.text

    def submit(self, script: str, deadline: Deadline) -> str:
        printed = self.ask(["sbatch", "--parsable", script], deadline)
        if not (job_id := re.search(r"^(\d+)(;\S+)?$", printed, re.MULTILINE)):
            raise ClusterError("scheduler", f"sbatch printed no job id: {printed.strip()}")
        return job_id[1]

    def jobs_named(self, wanted: str, since: float, deadline: Deadline) -> list[QueuedJob]:
        """As the controller saw them at some time after `since`, on the monotonic clock."""
        with deadline.holding(self._asking):
            if self._asked_at < since:
                deadline.sleep(self._asked_at + 1 - time.monotonic())  # at most once a second
                asked_at = time.monotonic()
                # Without --states, a job that has ended is not listed, however it ended;
                # and without --all, nor is one in a hidden partition.
                fields = "--Format=JobID:|,State:|,RestartCnt:|,Reason:|,Name:|"
                printed = self.ask(
                    ["squeue", "--me", "--all", "--noheader", "--states=all", fields], deadline
                )
                rows = re.findall(r"^(\d+)\|(.*?)\|(\d+)\|(.*?)\|(.*)\|$", printed, re.MULTILINE)
                self._queue = [
                    QueuedJob(id, state, int(restarts), reason, name)
                    for id, state, restarts, reason, name in rows
                ]
                self._asked_at = asked_at
            return [job for job in self._queue if job.name == wanted]

    def accounted_state(self, job_id: str, deadline: Deadline) -> str | None:
        """How the job's first start ended, if there is accounting and it knows by now."""
        argv = ["sacct", "-nPXD", f"--jobs={job_id}", "--format=State"]
        try:
            state = re.match(r"[A-Z_]+", self.ask(argv, deadline))
        except ClusterError:
            return None
        return state[0] if state and state[0] in ENDED else None

    def cancel(self, name: str, deadline: Deadline) -> None:
        self.ask(["scancel", f"--name={name}"], deadline)

    def nodes(self, partition: str | None, deadline: Deadline) -> list[Node]:
        """Those of a partition, or of the default one."""
        printed = self.ask(["sinfo", "--noheader", "--Node", "--format=%N|%T|%P"], deadline)
        rows = re.findall(r"^(.+)\|(.+)\|(.+?)(\*?)$", printed, re.MULTILINE)
        nodes = (
            Node(name, state)
            for name, state, within, default in rows
            if (within in partition.split(",") if partition else default)
        )
        return list(dict.fromkeys(nodes))
