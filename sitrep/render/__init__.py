"""Each module renders a Report in one form."""

from pathlib import Path

from perfmatrix.files import to_json, write_files
from perfmatrix.sitrep.history.records import Record
from perfmatrix.sitrep.render.badges import badge_files
from perfmatrix.sitrep.render.document import sitrep_document
from perfmatrix.sitrep.render.html import html_page
from perfmatrix.sitrep.render.junit import junit_xml
from perfmatrix.sitrep.render.markdown import markdown
from perfmatrix.sitrep.report import Report


def write_reports(report: Report, record: Record | None, out: Path) -> None:
    """`record` is the run as it would enter the history, if it may."""
    contents = {
        "sitrep.json": to_json(sitrep_document(report)),
        "report.md": markdown(report),
        "report.html": html_page(report),
        "junit.xml": junit_xml(report),
    }
    if record:
        contents["record.json"] = record.to_json()
    for name, badge in report.badges().items():
        contents |= badge_files(name, *badge)
    write_files({out / name: text for name, text in contents.items()})
    if not record:
        (out / "record.json").unlink(missing_ok=True)  # or an earlier run's would be published
