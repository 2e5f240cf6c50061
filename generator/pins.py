"""The commit that each action is pinned to, for each Node runtime."""

import json
from importlib.resources import files

NODE20_NOTE = (
    "GitHub removed Node 20 on 2026-09-23 and runs these actions on Node 24 with a warning; "
    "set github.runtime to node24 for the newer pins"
)


def pins(runtime: str) -> dict[str, str]:
    """What follows `uses:`, by action."""
    table = json.loads(files("perfmatrix.generator").joinpath("pins.json").read_bytes())
    return {
        action: "{}@{commit} # {tag}".format(action, **sets[runtime])
        for action, sets in table.items()
    }
