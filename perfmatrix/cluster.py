"""Where cases run, and how that place is reached."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from perfmatrix.errors import Place


@dataclass(frozen=True, slots=True)
class Lookup:
    """`{secret: NAME}` or `{var: NAME}`: read from the environment variable NAME at launch."""

    kind: Literal["secret", "var"]
    name: str
    place: Place = field(compare=False)


Setting = str | Lookup


def lookups_in(settings: Iterable[Setting | None]) -> list[Lookup]:
    return list(dict.fromkeys(one for one in settings if isinstance(one, Lookup)))


@dataclass(frozen=True, slots=True)
class Ssh:
    host: Setting
    port: Setting | None = None
    user: Setting | None = None
    key: Setting | None = None
    known_hosts: Setting | None = None

    def settings(self) -> list[Setting | None]:
        return [self.host, self.port, self.user, self.key, self.known_hosts]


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
        if self.ssh:
            yield from self.ssh.settings()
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
    architecture: str = "amd64"
    slurm: Slurm | None = None

    @property
    def backend(self) -> str:
        return "slurm" if self.slurm else "local"
