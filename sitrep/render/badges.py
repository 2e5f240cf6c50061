"""Badges: a shields.io endpoint file, and an SVG that needs no service."""

from anybadge import Badge

from perfmatrix.files import to_json

# shields.io's own colours of these names.
_COLOURS = {"brightgreen": "#44CC11", "yellow": "#DFB317", "red": "#E05D44", "lightgrey": "#9F9F9F"}


def badge_files(label: str, message: str, colour: str) -> dict[str, str]:
    # Any further key would make the endpoint invalid.
    endpoint = {"schemaVersion": 1, "label": label, "message": message, "color": colour}
    svg = Badge(label, message, default_color=_COLOURS[colour]).badge_svg_text
    return {f"badge-{label}.json": to_json(endpoint), f"badge-{label}.svg": svg}
