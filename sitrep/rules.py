"""The built-in rules of rules.toml, compiled. RE2 runs at the speed of grep and in linear time."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import re2


@dataclass(frozen=True, slots=True)
class Meaning:
    """What a line is evidence of. rules.toml explains the fields."""

    cause: str
    kind: str
    severity: str | None = None
    loud: bool = False

    @property
    def ends(self) -> bool:
        return self.kind in ("scheduler", "exit")


class Rules:
    def __init__(self) -> None:
        self._data = tomllib.loads(files(__package__).joinpath("rules.toml").read_text("utf-8"))
        self.progress = _any_of(self._data["progress"])
        self.cpu_fallback = _any_of(self._data["cpu_fallback"])
        self._quiet = _any_of(self._data["quiet"])
        self._raised = _any_of(self._data["raised"])
        self._harmless = _any_of(self._data["harmless"])

    @cached_property
    def interesting(self) -> Any:
        """Finds, in a whole block, every line that `meaning` or `sightings` may have a use for."""
        groups = [
            *(rule["patterns"] for rule in self._data["rule"]),
            *self._data["sightings"].values(),
        ]
        # Unanchored, so that a colour or a time stamp does not hide a line.
        loose = re.compile(r"(?<!\[)\^|\\s\*\$|\?P<\w+>")
        return _any_of([loose.sub("", one) for group in groups for one in group])

    def meaning(self, line: str, traceback: bytes) -> Meaning | None:
        raw = line.encode()
        if not (matching := self._failures.Match(raw)):
            return None
        harmless = self._harmless.search(raw)
        raised = b'File "' in traceback and self._raised.search(raw)
        quiet = not raised and self._quiet.search(raw)
        for index in sorted(matching):
            meaning, after = self._meanings[int(index)]
            heard = meaning.ends or (not harmless and (meaning.loud or not quiet))
            if heard and (after is None or after.search(traceback)):
                return meaning
        return None

    def sightings(self, line: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, pattern in self._sightings:
            if found := pattern.search(line):
                yield name, found.groupdict()

    @cached_property
    def _failures(self) -> Any:
        """Gives the index of every rule that matches, in one pass over the line."""
        rules = re2.Set.SearchSet(_options())
        for rule in self._data["rule"]:
            rules.Add(_joined(rule["patterns"]))
        rules.Compile()
        return rules

    @cached_property
    def _meanings(self) -> list[tuple[Meaning, Any]]:
        return [
            (
                Meaning(rule["cause"], rule["kind"], rule.get("severity"), rule.get("loud", False)),
                _any_of(rule["after"]) if "after" in rule else None,
            )
            for rule in self._data["rule"]
        ]

    @cached_property
    def _sightings(self) -> list[tuple[str, re.Pattern[str]]]:
        groups = self._data["sightings"].items()
        return [(name, re.compile(one)) for name, group in groups for one in group]


built_in = cache(Rules)


def _any_of(patterns: Sequence[str]) -> Any:
    return re2.compile(_joined(patterns), _options())


def _joined(patterns: Sequence[str]) -> bytes:
    return ("(?m)" + "|".join(f"(?:{one})" for one in patterns)).encode()


def _options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # any bytes at all
    options.max_mem, options.never_capture = 32 << 20, True
    return options
