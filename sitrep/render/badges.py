"""Badges: a shields.io endpoint file, and an SVG that needs no service."""

from html import escape

from perfmatrix.files import to_json

# The fill, and a colour of text that can be read on it.
_COLOURS = {
    "brightgreen": ("#2e8540", "#fff"),
    "yellow": ("#dfb317", "#222"),
    "red": ("#c9372c", "#fff"),
    "lightgrey": ("#bbb", "#222"),
}
# textLength fits the text to its box in any font, so no font has to be measured.
_CHARACTER, _PADDING = 6.4, 6
_PART = """\
  <rect x="{x}" width="{width}" height="20" fill="{fill}"/>
  <text x="{text_x}" y="14" textLength="{length}" fill="{ink}">{text}</text>
"""
_BADGE = """\
<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="20" role="img"
    font-family="Verdana,DejaVu Sans,sans-serif" font-size="11" style="border-radius:3px">
  <title>{title}</title>
{parts}</svg>
"""


def badge_files(label: str, message: str, colour: str) -> dict[str, str]:
    # Any further key would make the endpoint invalid.
    endpoint = {"schemaVersion": 1, "label": label, "message": message, "color": colour}
    x, parts = 0, ""
    for text, (fill, ink) in ((label, ("#555", "#fff")), (message, _COLOURS[colour])):
        length = round(len(text) * _CHARACTER)
        box = {"x": x, "width": length + 2 * _PADDING, "text_x": x + _PADDING, "length": length}
        parts += _PART.format(**box, fill=fill, ink=ink, text=escape(text))
        x += box["width"]
    svg = _BADGE.format(width=x, title=escape(f"{label}: {message}"), parts=parts)
    return {f"badge-{label}.json": to_json(endpoint), f"badge-{label}.svg": svg}
