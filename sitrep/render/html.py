"""report.html: one page that needs nothing from the network."""

from perfmatrix.sitrep.report import Report


def html_page(report: Report) -> str:
    return ""
