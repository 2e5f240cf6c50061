"""The plan: all that a manifest decides, derived once for templates, launchers and reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from string import Template
from typing import Any, Literal

from perfmatrix.errors import InputError, Place, Problem, suggest

AXES = ("dp", "fsdp", "tp", "pp")

Processes = Literal["per-gpu", "per-node", "single"]


@dataclass(frozen=True, slots=True)
class Mesh:
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def size(self) -> int:
        return self.dp * self.fsdp * self.tp * self.pp

    def __str__(self) -> str:
        return f"{self.dp}DP{self.fsdp}FSDP{self.tp}TP{self.pp}PP"


@dataclass(frozen=True, slots=True)
class Shape:
    """A mesh, the GPUs that hold it, and the processes that drive them."""

    mesh: Mesh
    nodes: int
    gpus_per_node: int
    processes: Processes

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def process_count(self) -> int:
        return {"per-gpu": self.gpus, "per-node": self.nodes, "single": 1}[self.processes]

    @property
    def gpus_per_process(self) -> int:
        return self.gpus // self.process_count

    def counts(self) -> dict[str, int]:
        """Every number of the shape, under its name in the manifest."""
        names = ("gpus", "nodes", "gpus_per_node", "process_count")
        return asdict(self.mesh) | {name: getattr(self, name) for name in names}


@dataclass(frozen=True, slots=True)
class Lookup:
    """`{secret: NAME}` or `{var: NAME}`: read from the environment variable NAME at launch."""

    kind: Literal["secret", "var"]
    name: str
    place: Place = field(compare=False)


Setting = str | Lookup


@dataclass(frozen=True, slots=True)
class Ssh:
    host: Setting
    port: Setting | None = None
    user: Setting | None = None
    key: Setting | None = None
    known_hosts: Setting | None = None


@dataclass(frozen=True, slots=True)
class Registry:
    user: Setting
    token: Setting


@dataclass(frozen=True, slots=True)
class Slurm:
    workdir: str
    ssh: Ssh | None = None
    registry: Registry | None = None
    partition: Setting | None = None
    account: Setting | None = None
    qos: Setting | None = None
    constraint: Setting | None = None
    exclusive: bool = False
    sbatch_args: tuple[str, ...] = ()
    srun_args: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    output_limit_bytes: int = 10**9
    output_exclude: tuple[str, ...] = ("checkpoints", "checkpoint_*", "*.ckpt")

    def settings(self) -> Iterator[Setting | None]:
        yield from (self.partition, self.account, self.qos, self.constraint)
        if ssh := self.ssh:
            yield from (ssh.host, ssh.port, ssh.user, ssh.key, ssh.known_hosts)
        if registry := self.registry:
            yield from (registry.user, registry.token)


HOSTED_RUNNER = ("ubuntu-24.04",)


@dataclass(frozen=True, slots=True)
class Cluster:
    name: str
    gpus_per_node: int | None = None  # None: one node holds any case
    max_nodes: int | None = None
    env: Mapping[str, Setting] = field(default_factory=dict)
    runs_on: tuple[str, ...] = HOSTED_RUNNER
    max_parallel: int | None = None
    slurm: Slurm | None = None

    @property
    def backend(self) -> str:
        return "slurm" if self.slurm else "local"


@dataclass(frozen=True, slots=True)
class Limits:
    time_s: float = 30 * 60
    queue_s: float = 60 * 60  # over all attempts
    silence_s: float | None = None
    retries: int = 0


@dataclass(frozen=True, slots=True)
class EventTag:
    tag: str
    folder: str | None = None  # a regex for the event files' folder, relative to the output
    rate: bool = False  # the source counts steps per second, and the metric seconds per step


@dataclass(frozen=True, slots=True)
class LogPattern:
    regex: str  # the value is the group `value`, or else the first; `step` is optional
    rate: bool = False


@dataclass(frozen=True, slots=True)
class JsonField:
    file: str
    field: str
    where: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class Clock:
    """One of the times that every case reports, such as `wall_time`."""

    name: str


Source = EventTag | LogPattern | JsonField | Clock
Summary = Literal["steady", "last", "first", "median", "mean", "min", "max", "sum"]

CLOCKS = ("wall_time", "startup_time", "compile_time", "queue_time", "pull_time")


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    sources: tuple[Source, ...]  # the first that has points is used
    unit: str = ""
    better: Literal["lower", "higher"] = "lower"
    summary: Summary = "median"
    scale: float = 1.0
    warmup: int = 1  # points that `steady` always leaves out
    tolerance: float = 0.05
    floor: float = 0.0  # a difference this small never counts
    min: float | None = None
    max: float | None = None
    curve: bool = False  # compare with the baseline at every step, not only in summary
    required: bool = True


@dataclass(frozen=True, slots=True)
class Size:
    """How much training a case does, where that is known."""

    steps: int | None = None
    global_batch: int | None = None


@dataclass(frozen=True, slots=True)
class Case:
    suite: str
    name: str
    place: Place
    shape: Shape
    cluster: Cluster
    framework: str | None
    image: str | None
    # Templates in which only what the backend decides is left open; see `argv`.
    command: tuple[str, ...]
    env: Mapping[str, Setting]  # the suite's and the case's; the cluster's comes beneath
    limits: Limits
    metrics: Mapping[str, Metric]
    size: Size
    # Without the preset's defaults, which say nothing about a run that someone else launched.
    stated_size: Size
    known_failure: str | None

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.name}"

    @property
    def gpu_hours(self) -> float:
        """The cost of one attempt that runs to its time limit."""
        return self.shape.gpus * self.limits.time_s / 3600

    @property
    def budget_s(self) -> float:
        """The longest that the case can take, with all its waiting and every retry."""
        queue_s = self.limits.queue_s if self.cluster.slurm else 0
        return queue_s + (1 + self.limits.retries) * self.limits.time_s

    @property
    def container_output(self) -> str:
        return f"/output/{self.name}"

    @property
    def uses_workload(self) -> bool:
        return "${_workload}" in self.command

    def argv(self, *, output: str, python: str, workload: str) -> list[str]:
        """The command, given the output folder and where the built-in workload is to be found."""
        paths = {"output": output, "_python": python, "_workload": workload}
        return [Template(part).substitute(paths) for part in self.command]

    def display_argv(self) -> list[str]:
        in_container = self.image and self.cluster.slurm
        output = self.container_output if in_container else f"<results>/{self.name}"
        return self.argv(output=output, python="python3", workload="transformer.py")

    def workload(self) -> dict[str, Any]:
        """What must be the same for two runs to be compared. The image and `env` are under test."""
        command = self.argv(output="$output", python="python3", workload="transformer.py")
        return self.shape.counts() | {"command": command}

    def lookups(self) -> list[Lookup]:
        settings: list[Setting | None] = list({**self.cluster.env, **self.env}.values())
        if self.cluster.slurm:
            settings += self.cluster.slurm.settings()
        return list(dict.fromkeys(one for one in settings if isinstance(one, Lookup)))

    def matches(self, glob: str) -> bool:
        """A filter names an id, a whole suite, or a case in any suite."""
        names = (self.id, self.suite, self.name)
        return any(fnmatchcase(name.casefold(), glob.casefold()) for name in names)


@dataclass(frozen=True, slots=True)
class Suite:
    name: str
    place: Place
    cluster: Cluster
    artifact_prefix: str
    baselines: Path
    require_baseline: bool
    cases: tuple[Case, ...]


@dataclass(frozen=True, slots=True)
class Install:
    """Where a workflow gets perfmatrix: a path in its repository, or a git URL and a commit."""

    path: str | None = None
    git: str | None = None
    commit: str | None = None


@dataclass(frozen=True, slots=True)
class GitHub:
    place: Place
    install: Install | None = None
    runtime: str = "node20"
    schedule: str | None = None
    pull_request: bool = False
    environment: str | None = None
    runs_on: tuple[str, ...] = HOSTED_RUNNER


@dataclass(frozen=True, slots=True)
class Rule:
    """A log line that matches `regex` is evidence of `cause`."""

    cause: str
    regex: str
    hint: str | None = None
    infrastructure: bool | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    manifest: Path
    name: str
    github: GitHub
    clusters: Mapping[str, Cluster]
    suites: Mapping[str, Suite]
    rules: tuple[Rule, ...] = ()
    warnings: tuple[Problem, ...] = ()

    @property
    def cases(self) -> list[Case]:
        return [case for suite in self.suites.values() for case in suite.cases]

    def select(self, filters: Sequence[str]) -> list[Case]:
        """The cases that match any filter, in plan order. A filter may hold several globs."""
        cases = self.cases
        globs = [glob for one in filters for glob in one.replace(",", " ").split()]
        matched = {glob: {case.id for case in cases if case.matches(glob)} for glob in globs}
        if problems := [
            Problem(
                f"no case matches '{glob}'",
                "no-such-case",
                Place(str(self.manifest)),
                suggest(glob, (case.id for case in cases)),
            )
            for glob, ids in matched.items()
            if not ids
        ]:
            raise InputError(*problems)
        chosen = set().union(*matched.values())
        return [case for case in cases if case.id in chosen or not globs]
