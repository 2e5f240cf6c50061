"""The verdict on a whole run: one model, which every renderer reads."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from perfmatrix.files import read_json
from perfmatrix.plan import Case, Plan
from perfmatrix.sitrep.collect import Collection
from perfmatrix.sitrep.judge import STATUSES, Judged, judge
from perfmatrix.text import shorten
from perfmatrix.units import count


@dataclass(frozen=True, slots=True)
class OtherJob:
    """A job that is not a case, such as a build, as its own sitrep.json tells of it."""

    name: str
    failed: bool
    summary: str


@dataclass(frozen=True, slots=True)
class Tally:
    """Counts for a suite or a run. The plan is the denominator."""

    label: str
    cases: Sequence[Judged]
    others: Sequence[OtherJob] = ()

    @property
    def counted(self) -> list[Judged]:
        return [one for one in self.cases if one.status != "skipped"]

    @property
    def failed(self) -> bool:
        return any(one.fails_run for one in self.cases) or any(one.failed for one in self.others)

    @property
    def statuses(self) -> dict[str, int]:
        counts = Counter(one.status for one in self.cases)
        return {status: counts[status] for status in STATUSES}

    @property
    def summary(self) -> str:
        parts = [f"{number} {status}" for status, number in self.statuses.items() if number]
        if known := sum(one.known for one in self.cases):
            parts[0] += f" ({known} known)"
        others = sum(one.failed for one in self.others)
        more = f"; {count(others, 'other job')} failed" if others else ""
        return f"{self.label}: {count(len(self.cases), 'case')}, {', '.join(parts)}{more}"

    @property
    def badge(self) -> tuple[str, str]:
        """The message and the colour."""
        if not (counted := self.counted):
            return "skipped", "lightgrey"
        jobs = sum(one.finished_well for one in counted)
        verdicts = Counter(
            verdict.name
            for one in counted
            for verdict in one.verdicts.values()
            if verdict.reading.metric.required or verdict.name != "invalid"
        )
        good, gated = verdicts["ok"] + verdicts["improved"], verdicts.total() - verdicts["ungated"]
        parts = [f"{jobs}/{len(counted)} jobs"]
        parts += [f"{good}/{gated} metrics"] if gated else []
        parts += [f"{verdicts['ungated']} ungated"] if verdicts["ungated"] else []
        if not jobs or (gated and not good + verdicts["ungated"]):
            return " | ".join(parts), "red"
        return " | ".join(parts), "yellow" if self.failed or jobs < len(counted) else "brightgreen"


@dataclass(frozen=True, slots=True)
class Report:
    plan: Plan
    cases: Sequence[Judged]
    others: Sequence[OtherJob] = ()
    warnings: Sequence[str] = ()

    @property
    def total(self) -> Tally:
        return Tally(self.plan.name, self.cases, self.others)

    @property
    def suites(self) -> dict[str, Tally]:
        grouped: dict[str, list[Judged]] = {}
        for one in self.cases:
            grouped.setdefault(one.case.suite, []).append(one)
        return {name: Tally(name, cases) for name, cases in grouped.items()}

    def only(self, suite: str) -> "Report":
        return replace(self, cases=self.suites[suite].cases, others=(), warnings=())

    def with_status(self, status: str) -> list[Judged]:
        return [one for one in self.cases if one.status == status]

    def failures_by_cause(self) -> dict[str, list[Judged]]:
        """New failures only; the commonest cause first."""
        groups: dict[str, list[Judged]] = {}
        for one in self.with_status("failed"):
            if one.diagnosis and not one.known:
                groups.setdefault(one.diagnosis.cause, []).append(one)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def remarks(self) -> list[tuple[Judged, str]]:
        """What a person should know, though it fails nothing."""
        remarks = []
        for one in self.cases:
            if one.known and one.diagnosis:
                known = f"known failure ({one.case.known_failure})"
                remarks.append((one, f"{known}; {one.diagnosis.cause}: {one.reason}"))
            if one.recovered:
                remarks.append(
                    (one, f"recovered; remove its known_failure ({one.case.known_failure})")
                )
            remarks += [
                (one, f"{name}: {v.detail}") for name, v in one.verdicts.items() if v.suspicious
            ]
            if one.status != "skipped":
                remarks += [
                    (one, note) for note in one.notes if note != one.reason or not one.diagnosis
                ]
        return remarks

    def rerun_command(self, case: Case) -> str:
        argv = ["perfmatrix", "run", str(self.plan.manifest), "--case", case.id, "--out", "results"]
        return shlex.join(argv)


def build_report(plan: Plan, collection: Collection, skipped: Mapping[str, str]) -> Report:
    """`skipped` gives, by case id, why a case was left out on purpose."""
    cases = [
        Judged(case, "skipped", notes=(skipped[case.id],))
        if case.id in skipped
        else judge(plan, case, collection.cases.get(case.id))
        for case in plan.cases
    ]
    others = {job.name: job for path in collection.sitreps if (job := _other_job(path, plan))}
    return Report(plan, cases, list(others.values()), collection.warnings)


def _other_job(path: Path, plan: Plan) -> OtherJob | None:
    folder = path.parent.name
    if folder == "artifact-final-report":  # JAX-Toolbox's own sum of the others
        return None
    try:
        document = read_json(path)
        if not isinstance(document, dict):
            raise ValueError(f"{path} is not a JSON object")
    except ValueError as error:
        return OtherJob(folder, True, str(error))
    if "cases" in document and document.get("name") == plan.name:
        return None  # an earlier report on this very run
    if "outcome" in document:
        failed = str(document["outcome"]).strip().lower() not in ("success", "skipped")
    else:
        failed = str(document.get("failed_tests", 0)) != "0" or document.get("badge_color") == "red"
    label = str(document.get("badge_label") or folder)
    name = label if label == folder else f"{label} ({folder})"
    return OtherJob(name, failed, shorten(str(document.get("summary", "")), 1000))
