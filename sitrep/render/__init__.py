"""Each module renders a Report in one form."""

from pathlib import Path

from perfmatrix.files import to_json, write_files
from perfmatrix.sitrep.render.badges import badge_files
from perfmatrix.sitrep.render.document import sitrep_document
from perfmatrix.sitrep.render.junit import junit_xml
from perfmatrix.sitrep.render.markdown import markdown
from perfmatrix.sitrep.report import Report


def write_reports(report: Report, out: Path) -> None:
    contents = {
        "sitrep.json": to_json(sitrep_document(report)),
        "report.md": markdown(report),
        "junit.xml": junit_xml(report),
    }
    for name, tally in report.suites.items():
        contents |= badge_files(name, *tally.badge)
    write_files({out / name: text for name, text in contents.items()})
