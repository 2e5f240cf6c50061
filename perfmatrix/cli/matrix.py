import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from perfmatrix import actions
from perfmatrix.cli import options
from perfmatrix.cli.output import print_json, print_table, say
from perfmatrix.generator.overrides import with_images
from perfmatrix.plan import AXES, Case
from perfmatrix.text import markdown_table
from perfmatrix.units import count, format_duration


@click.command()
@options.manifest
@options.cases
@options.images
@options.as_json
@click.option("--markdown", is_flag=True, help="Print a Markdown table.")
@click.option("--commands", is_flag=True, help="Print each case's command too.")
def matrix(
    manifest: Path,
    filters: tuple[str, ...],
    images: tuple[str, ...],
    as_json: bool,
    markdown: bool,
    commands: bool,
) -> None:
    """Check a manifest and show its cases.

    \b
    perfmatrix matrix perf.yaml
    perfmatrix matrix perf.yaml --case 'pax/*4PP' --commands
    """
    plan = options.load(manifest)
    cases = with_images(plan, plan.select(filters), images)
    rows = _rows(cases)
    if as_json:
        listed = [_document(case) for case in cases]
        print_json({"version": 1, "name": plan.name, "cases": listed, "totals": _totals(cases)})
    elif markdown:
        say(f"{markdown_table(rows)}\n\n{_summary(cases)}")
    else:
        print_table(rows, right=[*range(2, 9), 10, 11])
        for case in cases if commands else ():
            say(f"\n{case.id}\n  {shlex.join(case.display_argv())}")
        say(f"\n{_summary(cases)}")
    if actions.active():
        suites = list(dict.fromkeys(case.suite for case in cases))
        ids = [case.id for case in cases]
        actions.set_outputs({"cases": json.dumps(ids), "suites": json.dumps(suites)})


def _rows(cases: Sequence[Case]) -> list[list[str]]:
    rows = [["case", "cluster", *AXES, "nodes", "GPUs", "processes", "mode", "limit", "GPU-hours"]]
    for case in cases:
        counts = case.shape.counts()
        numbers = [str(counts[name]) for name in (*AXES, "nodes", "gpus", "process_count")]
        limit, hours = format_duration(case.limits.time_s), f"{case.gpu_hours:,.2f}"
        rows.append([case.id, case.cluster.name, *numbers, case.shape.processes, limit, hours])
    return rows


def _totals(cases: Sequence[Case]) -> dict[str, Any]:
    return {
        "cases": len(cases),
        "gpus": sum(case.shape.gpus for case in cases),
        "gpu_hours": sum(case.gpu_hours for case in cases),
        "gpu_hours_with_retries": sum(case.gpu_hours * (1 + case.limits.retries) for case in cases),
    }


def _summary(cases: Sequence[Case]) -> str:
    totals = _totals(cases)
    once, retried = totals["gpu_hours"], totals["gpu_hours_with_retries"]
    return (
        f"{count(len(cases), 'case')} on {count(totals['gpus'], 'GPU')} in all: "
        f"at most {once:,.2f} GPU-hours"
        + (f", or {retried:,.2f} if every case is retried." if retried > once else ".")
    )


def _document(case: Case) -> dict[str, Any]:
    shape = case.shape
    return {
        "id": case.id,
        "mesh": asdict(shape.mesh),
        "nodes": shape.nodes,
        "gpus_per_node": shape.gpus_per_node,
        "gpus": shape.gpus,
        "processes": shape.processes,
        "process_count": shape.process_count,
        "command": case.display_argv(),
        "cluster": case.cluster.name,
        "image": case.image,
        "time_limit_s": case.limits.time_s,
        "gpu_hours": case.gpu_hours,
    }
