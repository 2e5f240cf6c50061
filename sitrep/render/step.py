"""What sitrep tells the Actions runner: the step summary, outputs and annotations."""

from pathlib import Path

from perfmatrix import actions
from perfmatrix.sitrep.render.cells import status_text
from perfmatrix.sitrep.render.markdown import cut_to, markdown
from perfmatrix.sitrep.report import Report


def write_step(report: Report, out: Path) -> None:
    total = report.total
    message, colour = total.badge
    actions.add_summary(cut_to(markdown(report), actions.MAX_SUMMARY_BYTES))
    actions.set_outputs(
        {
            "outcome": "failure" if total.failed else "success",
            "summary": total.summary,
            **total.statuses,
            "badge-message": message,
            "badge-color": colour,
            "report": out,
        }
    )


def annotations(report: Report) -> list[str]:
    """Placed on each case's line in the manifest."""
    errors = [
        (one.reason, f"{one.case.id}: {status_text(report, one)}", one.case.place)
        for status in ("failed", "regressed", "missing", "ungated")
        for one in report.with_status(status)
        if one.fails_run
    ]
    warnings = [(text, one.case.id, one.case.place) for one, text in report.remarks()]
    return [
        *actions.annotations(
            "error",
            [*errors, *((one.summary, one.name, None) for one in report.others if one.failed)],
        ),
        *actions.annotations(
            "warning", [*warnings, *((one, "sitrep", None) for one in report.warnings)]
        ),
    ]
