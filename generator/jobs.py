"""Divides a plan's cases among workflow jobs, within GitHub's limits."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from perfmatrix.errors import Problem
from perfmatrix.plan import Case, Lookup, Plan, Suite
from perfmatrix.units import format_duration

MAX_MATRIX_JOBS = 256
HOSTED_LIMIT_MINUTES = 6 * 60
SELF_HOSTED_LIMIT_MINUTES = 5 * 24 * 60
# For connecting and bringing output back; and for installing, cleaning up and uploading.
STEP_MARGIN_MINUTES = 10
JOB_MARGIN_MINUTES = 15

# The workflow sets these itself, on the step that also receives the secrets.
_TAKEN = ("MANIFEST", "CASE", "CASES", "IMAGES")


@dataclass(frozen=True, slots=True)
class SuiteJob:
    id: str
    suite: Suite
    cases: tuple[Case, ...]
    lookups: tuple[Lookup, ...]
    step_minutes: int

    @property
    def job_minutes(self) -> int:
        return self.step_minutes + JOB_MARGIN_MINUTES

    @property
    def holds_secrets(self) -> bool:
        return any(lookup.kind == "secret" for lookup in self.lookups)

    @property
    def needs_trust(self) -> bool:
        """A fork's pull request may not run this job."""
        return self.holds_secrets or self_hosted(self.suite.cluster.runs_on)

    @property
    def pulls_with_own_token(self) -> bool:
        return any(lookup.name.upper() == "GITHUB_TOKEN" for lookup in self.lookups)

    @property
    def needs_jax(self) -> bool:
        return not self.suite.cluster.slurm and self.cases[0].framework == "jax"


def self_hosted(labels: tuple[str, ...]) -> bool:
    return not (len(labels) == 1 and re.match(r"(ubuntu|macos|windows)-", labels[0]))


def suite_jobs(plan: Plan) -> list[SuiteJob]:
    jobs: dict[str, SuiteJob] = {}
    for suite in plan.suites.values():
        for start in range(0, len(suite.cases), MAX_MATRIX_JOBS):
            cases = suite.cases[start : start + MAX_MATRIX_JOBS]
            job_id = stem = "run-" + suite.name.lower().replace(".", "_")
            part = 1
            while job_id in jobs:
                job_id = f"{stem}-{(part := part + 1)}"
            lookups = tuple(dict.fromkeys(one for case in cases for one in case.lookups()))
            jobs[job_id] = SuiteJob(job_id, suite, cases, lookups, max(map(_step_minutes, cases)))
    return list(jobs.values())


def check_jobs(jobs: Iterable[SuiteJob]) -> Iterator[Problem]:
    kinds: dict[str, str] = {}
    for job in jobs:
        yield from _check_budget(job)
        for lookup in job.lookups:
            name = lookup.name.upper()
            if name in _TAKEN or (name.startswith("GITHUB_") and name != "GITHUB_TOKEN"):
                message = f"the name {lookup.name} is reserved inside the workflow"
                yield Problem(message, "reserved-name", lookup.place, f"rename the {lookup.kind}")
            if kinds.setdefault(name, lookup.kind) != lookup.kind:
                message = f"{lookup.name} is used both as a secret and as a var"
                yield Problem(message, "reserved-name", lookup.place, "rename one of them")


def _step_minutes(case: Case) -> int:
    return math.ceil(case.budget_s / 60) + STEP_MARGIN_MINUTES


def _check_budget(job: SuiteJob) -> Iterator[Problem]:
    own = self_hosted(job.suite.cluster.runs_on)
    limit = SELF_HOSTED_LIMIT_MINUTES if own else HOSTED_LIMIT_MINUTES
    if job.job_minutes <= limit:
        return
    case = max(job.cases, key=lambda case: case.budget_s)
    limits = case.limits
    parts = [f"queue_limit {format_duration(limits.queue_s)}"] if case.cluster.slurm else []
    parts.append(f"{limits.retries + 1} x time_limit {format_duration(limits.time_s)}")
    parts.append(f"{STEP_MARGIN_MINUTES + JOB_MARGIN_MINUTES}m to set up and upload")
    message = (
        f"{case.id} may take {format_duration(job.job_minutes * 60)} ({' + '.join(parts)}), but "
        f"GitHub ends a job on a {'self-' * own}hosted runner after {format_duration(limit * 60)}"
    )
    hint = "lower the limits or retries" + ("" if own else ", or set runs_on to your own runner")
    yield Problem(message, "over-budget", case.place, hint)


def runner_warnings(plan: Plan, root: Path) -> Iterator[Problem]:
    """What will go wrong on the runner, unless it is set up in a way that cannot be seen here."""
    path = plan.github.install and plan.github.install.path
    if path and not (root / path / "requirements/runtime.txt").exists():
        message = f"the workflow installs perfmatrix from '{path}', and its source is not there"
        hint = "copy the source there, or set github.install to {git: URL, commit: SHA}"
        yield Problem(message, "no-source", plan.github.place, hint)
    for suite in plan.suites.values():
        slurm = suite.cluster.slurm
        if slurm and not (slurm.ssh and slurm.ssh.key) and not self_hosted(suite.cluster.runs_on):
            message = f"a hosted runner cannot reach {suite.cluster.name} without ssh.key"
            hint = "add ssh with a key, or set the cluster's runs_on to a runner of your own"
            yield Problem(message, "no-access", suite.place, hint)
