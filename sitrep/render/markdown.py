"""report.md and the step summary. What needs a person comes first."""

import re
from collections.abc import Iterator, Sequence

from perfmatrix.actions import disarm
from perfmatrix.sitrep.judge import Judged
from perfmatrix.sitrep.render.cells import case_table
from perfmatrix.sitrep.report import Report
from perfmatrix.text import markdown_table, markdown_text, printable
from perfmatrix.units import count

_CUT = "\n\nThe rest does not fit here. It is in `report.md`, in the report's artifact.\n"


def markdown(report: Report, max_bytes: int | None = None) -> str:
    """A report that is too long loses whole parts from its end."""
    parts = [disarm(part) for part in _parts(report)]
    room = (max_bytes or 0) - len(_CUT)
    for number, part in enumerate(parts if max_bytes else ()):
        if (room := room - len(part.encode()) - 2) < 0:
            return "\n\n".join(parts[:number]) + _CUT
    return "\n\n".join(parts) + "\n"


def _parts(report: Report) -> Iterator[str]:
    total = report.total
    yield f"# {'❌' if total.failed else '✅'} {markdown_text(total.summary)}"
    for cause, cases in report.failures_by_cause().items():
        diagnosis = cases[0].diagnosis
        assert diagnosis
        yield f"## Failed: `{cause}` ({count(len(cases), 'case')})"
        yield f"At fault: {diagnosis.at_fault}. {markdown_text(diagnosis.hint, code=True)}"
        yield from (_entry(report, one) for one in cases)
    sections = {
        "Regressed": report.with_status("regressed"),
        "Without the baseline that their suite requires": [
            one for one in report.with_status("ungated") if one.fails_run
        ],
    }
    for title, cases in sections.items():
        if cases:
            yield f"## {title} ({count(len(cases), 'case')})"
            yield from (_entry(report, one) for one in cases)
    if missing := report.with_status("missing"):
        yield f"## Missing ({count(len(missing), 'case')})"
        yield "These were planned, and left no result."
        yield from _in_parts([report.rerun_command(one.case) for one in missing])
    if report.others:
        yield "## Other jobs"
        rows = [
            [one.name, "failed" if one.failed else "passed", one.summary] for one in report.others
        ]
        yield markdown_table([["job", "status", "summary"], *rows])
    notes = [
        f"**{markdown_text(one.case.id)}**: {markdown_text(text)}" for one, text in report.remarks()
    ]
    if notes := notes + [markdown_text(warning) for warning in report.warnings]:
        yield "## Notes"
        yield "\n".join(f"- {note}" for note in notes)
    for tally in report.suites.values():
        yield f"## {markdown_text(tally.summary)}"
        if reasons := dict.fromkeys(one.reason for one in tally.cases if one.status == "skipped"):
            yield f"Skipped: {markdown_text('; '.join(reasons))}."
        yield markdown_table(case_table(tally))


def _entry(report: Report, judged: Judged) -> str:
    heading = f"**{markdown_text(judged.case.id)}**: {markdown_text(judged.reason)}"
    context = judged.diagnosis.context if judged.diagnosis else ()
    blocks = [_fenced(context, "text")] if context else []
    return "\n\n".join([heading, *blocks, _fenced([report.rerun_command(judged.case)], "sh")])


def _in_parts(commands: Sequence[str]) -> Iterator[str]:
    return (_fenced(commands[start : start + 100], "sh") for start in range(0, len(commands), 100))


def _fenced(lines: Sequence[str], language: str) -> str:
    text = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
