"""From a manifest file to a plan, with every problem reported in one pass."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from perfmatrix.errors import InputError, Problem, suggest
from perfmatrix.generator.cases import SuiteCases, environment, setting
from perfmatrix.generator.document import Section, read_document
from perfmatrix.generator.schema import validate
from perfmatrix.generator.shapes import sweep_size
from perfmatrix.plan import (
    HOSTED_RUNNER,
    Case,
    Cluster,
    GitHub,
    Install,
    Plan,
    Registry,
    Rule,
    Slurm,
    Ssh,
    Suite,
)
from perfmatrix.units import parse_bytes

MAX_CASES = 10_000

_ANY_BACKEND = {"backend", "gpus_per_node", "max_nodes", "max_parallel", "runs_on", "env"}


def load_plan(path: Path) -> Plan:
    problems: list[Problem] = []
    warnings: list[Problem] = []
    root = validate(read_document(path, problems), str(path), problems)
    _refuse_too_many_cases(root, problems)
    github = _github(root.section("github"), problems)
    clusters = {"local": Cluster("local", runs_on=github.runs_on)}
    for name, section in root.section("clusters").items():
        clusters[name] = _cluster(name, section, github, problems)

    suites = {}
    for name, section in root.section("suites").items():
        place = root["suites"].key_places[name]
        if not (section.invalid or section.keys() & {"framework", "command"}):
            hint = "set framework to jax, pax, t5x or maxtext, or give a command"
            problems.append(Problem(f"suite {name} has nothing to run", "no-command", place, hint))
        cluster = _cluster_of(section, clusters, root, problems)
        suites[name] = Suite(
            name=name,
            place=place,
            cluster=cluster,
            artifact_prefix=section.get("artifact_prefix", name),
            baselines=path.parent / section.get("baselines", f"baselines/{name}"),
            require_baseline=section.get("require_baseline", False),
            cases=tuple(SuiteCases(name, section, cluster, problems, warnings)),
        )
    problems += _clashes(suites.values())
    if problems:
        raise InputError(*problems)
    return Plan(
        manifest=path,
        name=root["name"],
        github=github,
        clusters=clusters,
        suites=suites,
        rules=tuple(Rule(**rule) for rule in root.get("rules", ())),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _refuse_too_many_cases(root: Section, problems: list[Problem]) -> None:
    entries = [
        entry for suite in root.section("suites").values() for entry in suite.get("cases", ())
    ]
    if (total := sum(map(sweep_size, entries))) > MAX_CASES:
        message = f"the sweeps make {total:,} cases, and a manifest may have {MAX_CASES:,}"
        place, hint = max(entries, key=sweep_size).place, "narrow this sweep, the largest"
        raise InputError(*problems, Problem(message, "too-large", place, hint))


def _labels(section: Section, default: tuple[str, ...]) -> tuple[str, ...]:
    labels = section.get("runs_on", default)
    return (labels,) if isinstance(labels, str) else tuple(labels)


def _github(section: Section, problems: list[Problem]) -> GitHub:
    install = section.section("install")
    complete = install.invalid or set(install) in ({"path"}, {"git", "commit"})
    if "install" in section and not complete:
        message = "install takes either a path, or both git and commit"
        problems.append(Problem(message, "bad-install", install.place))
    return GitHub(
        place=section.place,
        install=Install(**install) if install else None,
        runtime=section.get("runtime", "node20"),
        schedule=" ".join(section.get("schedule", "").split()) or None,
        pull_request=section.get("pull_request", False),
        environment=section.get("environment"),
        runs_on=_labels(section, HOSTED_RUNNER),
    )


def _cluster(name: str, section: Section, github: GitHub, problems: list[Problem]) -> Cluster:
    if section.get("backend") == "local":
        for key in section.keys() - _ANY_BACKEND:
            message, hint = f"the local backend has no use for '{key}'", "set backend to slurm"
            problems.append(Problem(message, "unknown-key", section.key_places[key], hint))
    return Cluster(
        name=name,
        gpus_per_node=section.get("gpus_per_node"),
        max_nodes=section.get("max_nodes"),
        env=environment(section),
        runs_on=_labels(section, github.runs_on),
        max_parallel=section.get("max_parallel"),
        slurm=_slurm(section, problems) if section.get("backend") == "slurm" else None,
    )


def _slurm(section: Section, problems: list[Problem]) -> Slurm:
    def settings(of: Section, *keys: str) -> dict[str, Any]:
        return {key: setting(of, key) for key in keys}

    options = settings(section, "partition", "account", "qos", "constraint")
    lists = ("sbatch_args", "srun_args", "mounts", "setup", "output_exclude")
    options |= {key: tuple(section[key]) for key in lists if key in section}
    if "output_limit" in section:
        options["output_limit_bytes"] = parse_bytes(section["output_limit"])
    if ssh := section.section("ssh"):
        options["ssh"] = Ssh(**settings(ssh, "host", "port", "user", "key", "known_hosts"))
        port = ssh.get("port")
        if isinstance(port, str) and not (port.isdecimal() and 0 < int(port[:6]) < 65536):
            message = f"port must be a number from 1 to 65535, not '{port}'"
            problems.append(Problem(message, "bad-value", ssh.at("port")))
    if registry := section.section("registry"):
        options["registry"] = Registry(**settings(registry, "user", "token"))
    return Slurm(section.get("workdir", ""), exclusive=section.get("exclusive", False), **options)


def _cluster_of(
    suite: Section, clusters: dict[str, Cluster], root: Section, problems: list[Problem]
) -> Cluster:
    name = suite.get("cluster", "local")
    reported = root.invalid or name in root.section("clusters").invalid
    if name not in clusters and not reported:
        message, hint = f"there is no cluster '{name}'", suggest(name, clusters)
        problems.append(Problem(message, "unknown-cluster", suite.at("cluster"), hint))
    return clusters.get(name, clusters["local"])


def _clashes(suites: Iterable[Suite]) -> Iterable[Problem]:
    """Letter case does not tell names apart, for GitHub or for some file systems."""
    names: dict[str, Suite] = {}
    artifacts: dict[tuple[str, str], Case] = {}
    for suite in suites:
        if (other := names.setdefault(suite.name.lower(), suite)) is not suite:
            message = f"the suites {other.name} and {suite.name} differ only in letter case"
            yield Problem(message, "duplicate-id", suite.place, "rename one of them")
        for case in suite.cases:
            first = artifacts.setdefault((suite.artifact_prefix.lower(), case.name.lower()), case)
            if first is case:
                continue
            if first.suite != case.suite:
                message = f"{case.id} and {first.id} would share one artifact"
                hint = "give the suites different values of artifact_prefix"
            elif first.place == case.place:
                message = f"this sweep gives {case.id} more than once"
                hint = "give it a name that holds what is swept, such as ${dp}DP_${nodes}N"
            else:
                message = f"{case.id} is already defined on line {first.place.line}"
                hint = "give one of them a name of its own"
            yield Problem(message, "duplicate-id", case.place, hint)
