import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from perfmatrix import actions
from perfmatrix.cli import options
from perfmatrix.cli.output import print_annotations, print_json, print_table, say, tell
from perfmatrix.plan import Plan
from perfmatrix.sitrep.collect import collect
from perfmatrix.sitrep.render import write_reports
from perfmatrix.sitrep.render.cells import case_table
from perfmatrix.sitrep.render.document import sitrep_document
from perfmatrix.sitrep.render.step import annotations, write_step
from perfmatrix.sitrep.report import Report, build_report


@click.command()
@options.manifest
@click.option("--artifacts", type=click.Path(path_type=Path), help="A folder or zip of results.")
@click.option("--run-id", type=int, help="Download the artifacts of this workflow run instead.")
@click.option("--repo", metavar="OWNER/NAME", envvar="GITHUB_REPOSITORY", help="With --run-id.")
@click.option(
    "--out",
    type=options.FOLDER,
    default="report",
    show_default=True,
    help="Gets the reports and badges.",
)
@options.cases
@click.option(
    "--untrusted",
    metavar="SUITES",
    default="",
    help="Suites that a fork's pull request could not run.",
)
@options.as_json
def sitrep(
    manifest: Path,
    artifacts: Path | None,
    run_id: int | None,
    repo: str | None,
    out: Path,
    filters: tuple[str, ...],
    untrusted: str,
    as_json: bool,
) -> None:
    """Judge a run, and write the reports and badges.

    \b
    perfmatrix sitrep perf.yaml --artifacts results --out report
    perfmatrix sitrep perf.yaml --repo acme/models --run-id 8732236702
    """
    if (artifacts is None) == (run_id is None) or (run_id and not repo):
        raise click.UsageError("give either --artifacts, or --run-id and --repo")
    plan = options.load(manifest)
    selected = {case.id for case in plan.select(filters)}
    skipped = {case.id: "left out by the filter" for case in plan.cases if case.id not in selected}
    why = "a pull request from a fork gets no secrets and no self-hosted runner"
    skipped |= {case.id: why for case in plan.cases if case.suite in untrusted.split()}
    report = judge_run(plan, artifacts or (str(repo), run_id or 0), skipped)
    write_reports(report, out)
    if actions.active():
        write_step(report, out)
    if as_json:
        print_json(sitrep_document(report))
    else:
        print_report(report)
    print_annotations(annotations(report))
    tell(f"The reports and badges are in {out}")
    sys.exit(report.total.failed)


def judge_run(plan: Plan, source: Path | tuple[str, int], skipped: dict[str, str]) -> Report:
    """`source` is a folder or archive, or a repository and a run id."""
    with TemporaryDirectory(prefix="perfmatrix-") as temporary:
        scratch, warnings = Path(temporary), []
        if not isinstance(source, Path):
            from perfmatrix.sitrep.download import download_run  # requests is slow to import
            from perfmatrix.sitrep.github import GitHubApi

            warnings = download_run(GitHubApi.from_environment(), *source, plan, scratch / "run")
            source = scratch / "run"
        collection = collect(plan, source, scratch)
        collection.warnings += warnings
        return build_report(plan, collection, skipped)


def print_report(report: Report) -> None:
    total = report.total
    print_table(case_table(total, times=("compile_time", "wall_time")))
    for cause, cases in report.failures_by_cause().items():
        diagnosis = cases[0].diagnosis
        assert diagnosis
        say(f"\n{cause} (at fault: {diagnosis.at_fault}). {diagnosis.hint}", bold=True)
        for one in cases:
            say(f"  {one.case.id}: {one.reason}\n    {report.rerun_command(one.case)}")
    if regressed := report.with_status("regressed"):
        say("\nregressed", bold=True)
        for one in regressed:
            say(f"  {one.case.id}: {one.reason}\n    {report.rerun_command(one.case)}")
    notes = [
        f"{one.name}: {'failed' if one.failed else 'passed'}. {one.summary}"
        for one in report.others
    ]
    notes += [f"{one.case.id}: {text}" for one, text in report.remarks()]
    if notes := [*notes, *report.warnings]:
        say("\nnotes", bold=True)
        say("\n".join(f"  {note}" for note in notes))
    say(f"\n{total.summary}", bold=True, fg="red" if total.failed else "green")
