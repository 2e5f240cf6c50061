"""Changes that one run makes to the plan: another cluster, or other images."""

import re
from collections.abc import Sequence
from dataclasses import replace

from perfmatrix.errors import InputError, Problem, suggest
from perfmatrix.generator.shapes import check_size
from perfmatrix.plan import Case, Plan


def on_cluster(plan: Plan, cases: Sequence[Case], name: str) -> list[Case]:
    if not (cluster := plan.clusters.get(name)):
        hint = suggest(name, plan.clusters)
        raise InputError(Problem(f"there is no cluster '{name}'", "unknown-cluster", help=hint))
    if problems := [
        Problem(f"{case.id}: {misfit.message}", misfit.code, case.place, "leave it out with --case")
        for case in cases
        if (misfit := check_size(case.shape, cluster))
    ]:
        raise InputError(*problems)
    return [replace(case, cluster=cluster) for case in cases]


def with_images(plan: Plan, cases: Sequence[Case], overrides: Sequence[str]) -> list[Case]:
    """Each word is `SUITE=IMAGE`, or `IMAGE` for every suite that has one."""
    images: dict[str, str] = {}
    for word in (word for one in overrides for word in one.replace(",", " ").split()):
        suite, _, image = word.rpartition("=")
        if suite and suite not in plan.suites:
            hint = suggest(suite, plan.suites)
            raise InputError(Problem(f"there is no suite '{suite}'", "bad-image", help=hint))
        if not re.fullmatch(r"[\w./][\w./:@#+-]*", image, re.ASCII):
            hint = "write SUITE=IMAGE, such as pax=ghcr.io/nvidia/jax:upstream-pax"
            raise InputError(Problem(f"'{word}' does not name an image", "bad-image", help=hint))
        images[suite] = image
    return [
        replace(case, image=images.get(case.suite) or (case.image and images.get("", case.image)))
        for case in cases
    ]
