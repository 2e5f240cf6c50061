"""sitrep.json."""

from dataclasses import asdict
from typing import Any

from perfmatrix.causes import diagnosis_fields
from perfmatrix.sitrep.gates import Verdict
from perfmatrix.sitrep.judge import Judged
from perfmatrix.sitrep.render.markdown import markdown
from perfmatrix.sitrep.report import Report, Tally

VERSION = 1


def sitrep_document(report: Report) -> dict[str, Any]:
    return {
        "version": VERSION,
        "name": report.plan.name,
        **_totals(report.total, report),
        "suites": {name: _totals(one, report.only(name)) for name, one in report.suites.items()},
        "cases": [_case(report, one) for one in report.cases],
        "other_jobs": [asdict(one) for one in report.others],
        "warnings": list(report.warnings),
    }


def _totals(tally: Tally, report: Report) -> dict[str, Any]:
    """The first eight keys are JAX-Toolbox's."""
    message, colour = tally.badge
    passed = sum(one.finished_well and not one.fails_run for one in tally.cases)
    return {
        "summary": tally.summary,
        "total_tests": len(tally.counted),
        "passed_tests": passed,
        "failed_tests": len(tally.counted) - passed,
        "badge_label": tally.label,
        "badge_color": colour,
        "badge_message": message,
        "full_result_markdown": markdown(report),
        "outcome": "failure" if tally.failed else "success",
        "counts": tally.statuses,
    }


def _case(report: Report, judged: Judged) -> dict[str, Any]:
    result = judged.result
    attempts = result.attempts if result else ()
    return {
        "id": judged.case.id,
        "status": judged.status,
        **diagnosis_fields(judged.diagnosis),
        "reason": judged.reason,
        "known_failure": judged.case.known_failure,
        "metrics": {name: _verdict(one) for name, one in judged.verdicts.items()},
        **judged.measurement.extra_fields(),
        "hardware": result and result.final.hardware,
        "image": result and result.image,
        "attempts": [
            {key: getattr(one, key) for key in ("state", "cause", "detail", "job_id", "nodes")}
            for one in attempts
        ],
        "notes": judged.notes,
        "rerun": report.rerun_command(judged.case),
    }


def _verdict(verdict: Verdict) -> dict[str, Any]:
    return verdict.reading.fields() | {
        "better": verdict.reading.metric.better,
        "baseline": verdict.baseline,
        "verdict": verdict.name,
        "detail": verdict.detail,
        "suspicious": verdict.suspicious,
    }
