"""The batch script, as a pure function of the case. No secret is ever part of it."""

import math
import re
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from perfmatrix.cluster import Slurm
from perfmatrix.launcher.devices import with_cpu_devices
from perfmatrix.launcher.settings import is_secret, resolve
from perfmatrix.plan import Case

TOKEN_VARIABLE = "PERFMATRIX_REGISTRY_TOKEN"
_MOUNT = PurePosixPath("/perfmatrix")
_DOCKER_HUB = "registry-1.docker.io"

# `facts` is how the launcher follows the job without asking the scheduler.
_PROLOGUE = """
# Only one job ever runs in this folder, even if Slurm requeues it or was sent it twice.
(set -C && echo "job_id=$SLURM_JOB_ID" >"$pm_dir/facts") 2>/dev/null || exit 1
pm_fact() { echo "$1=$2" >>"$pm_dir/facts"; }
pm_mark() { pm_fact "$1" "$(command -p date +%s.%N)"; }
trap 'pm_status=$?; pm_mark ended; pm_fact exit "$pm_status"' EXIT
trap 'exit 143' TERM
pm_fact nodes "$(scontrol show hostnames | xargs)"
pm_mark allocated
if pm_gpus=$(timeout 30 nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null); then
    pm_fact hardware "${pm_gpus%%$'\\n'*}"
fi
pm_srun=$(command -v srun)
set -e
"""
_SECRETS = """\
while IFS= read -r -d '' pm_pair; do export "${pm_pair?}"; done <"$pm_dir/secrets"
command -p rm "$pm_dir/secrets"
"""


def batch_script(
    case: Case,
    slurm: Slurm,
    folder: PurePosixPath,
    cwd: str,
    queue_s: float,
    avoid: Sequence[str] = (),
) -> str:
    """`folder` is the job's own on the cluster, and its name is the job's."""
    exports = _environment(case)
    lines = ["#!/bin/bash"]
    lines += [f"#SBATCH {line}" for line in _directives(case, slurm, folder, cwd, queue_s, avoid)]
    lines += ["", f"pm_dir={shlex.quote(str(folder))}{_PROLOGUE}"]
    if secret_environment(case, slurm):
        lines.append(_SECRETS)
    lines += [f"export {name}={shlex.quote(value)}" for name, value in exports.items()]
    if credentials(case, slurm):
        lines.append('export ENROOT_CONFIG_PATH="$pm_dir/enroot"')
    lines += [*slurm.setup, "", *_steps(case, slurm, folder)]
    return "\n".join(lines) + "\n"


def secret_environment(case: Case, slurm: Slurm) -> dict[str, str]:
    """Reaches the job in a private file, which the script reads and removes."""
    settings = {**case.cluster.env, **case.env}
    if slurm.registry and credentials(case, slurm):
        settings[TOKEN_VARIABLE] = slurm.registry.token
    return {name: resolve(value) for name, value in settings.items() if is_secret(value)}


def credentials(case: Case, slurm: Slurm) -> str | None:
    """enroot's netrc file. It expands a password that starts with `$`, so it holds no token."""
    if not (slurm.registry and case.image) or case.image.startswith((".", "/")):
        return None
    registry, found, _ = pyxis_image(case.image).removeprefix("docker://").partition("#")
    hosts = [registry.rpartition("@")[2].partition(":")[0] if found else _DOCKER_HUB]
    hosts += ["authn.nvidia.com"] if hosts == ["nvcr.io"] else []
    login = f"login {resolve(slurm.registry.user)} password ${TOKEN_VARIABLE}"
    return "".join(f"machine {host} {login}\n" for host in hosts)


def pyxis_image(image: str) -> str:
    """`registry#name:tag` or `registry#name:sha256:HEX`: the forms that enroot 3.5 and 4 share."""
    if image.startswith((".", "/", "dockerd://")):
        return image
    image = re.sub(r"(:[\w.-]+)?@sha256:", ":sha256:", image.removeprefix("docker://"))
    first, slash, rest = image.partition("/")
    if "#" in image or not slash or not (first == "localhost" or re.search("[.:]", first)):
        return image
    return rest if first == "docker.io" else f"{first}#{rest}"


def allocation(case: Case, slurm: Slurm) -> list[str]:
    """The options that decide whether, and where, the job can run."""
    chosen = {
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
    }
    return [
        *_tasks(case),
        f"--gpus-per-node={case.shape.gpus_per_node}",
        f"--time={math.ceil(case.limits.time_s / 60)}",
        *(f"--{name}={resolve(value).strip()}" for name, value in chosen.items() if value),
        *(["--exclusive"] if slurm.exclusive else []),
    ]


def options(written: Sequence[str]) -> list[str]:
    """An option and its value may be one item, with `=` or a space between them, or two."""
    return [re.sub(r"^(--[\w-]+) +|^(-\w) +", _joined, one) for one in written]


def _joined(found: re.Match[str]) -> str:
    return f"{found[1]}=" if found[1] else found[2]


def _tasks(case: Case) -> list[str]:
    shape = case.shape
    per_node = shape.process_count // shape.nodes
    return [
        f"--nodes={shape.nodes}",
        f"--ntasks={shape.process_count}",
        f"--ntasks-per-node={per_node}",
    ]


def _directives(
    case: Case, slurm: Slurm, folder: PurePosixPath, cwd: str, queue_s: float, avoid: Sequence[str]
) -> list[str]:
    # If the launcher and its clean-up both die, Slurm itself drops the job from the queue.
    deadline_minutes = math.ceil((queue_s + case.limits.time_s) / 60) + 10
    lines = [[one] for one in allocation(case, slurm)]
    lines.append([f"--deadline=now+{deadline_minutes}minutes"])
    if slurm.sbatch_args:
        lines.append(options(slurm.sbatch_args))
    if avoid:
        # The last --exclude wins, so it must hold the manifest's too.
        own = re.findall(r"(?:^| )(?:--exclude[= ]|-x ?)(\S+)", " ".join(slurm.sbatch_args))
        lines.append([f"--exclude={','.join([*own, *avoid])}"])
    log = str(folder / "log").replace("%", "%%")
    ours = [f"--job-name={folder.name}", f"--chdir={cwd}", f"--output={log}", "--open-mode=append"]
    return [" ".join(map(_directive_word, line)) for line in [*lines, *([one] for one in ours)]]


def _directive_word(word: str) -> str:
    """sbatch has quoting of its own, in which a bare `#` starts a comment even inside a word."""
    if re.fullmatch(r"[\w=+:,./%@-]+", word, re.ASCII):
        return word
    return '"' + re.sub(r'([\\"])', r"\\\1", " ".join(word.splitlines())) + '"'


def _environment(case: Case) -> dict[str, str]:
    settings = {**case.cluster.env, **case.env}
    env = {"PYTHONUNBUFFERED": "1"}
    env |= {name: resolve(value) for name, value in settings.items() if not is_secret(value)}
    flags = env.get("XLA_FLAGS", "")
    if env.get("JAX_PLATFORMS") == "cpu" and "xla_force_host_platform_device_count" not in flags:
        env["XLA_FLAGS"] = with_cpu_devices(flags, case.shape.gpus_per_process)
    return env


def _steps(case: Case, slurm: Slurm, folder: PurePosixPath) -> list[str]:
    def srun(*args: str) -> str:
        return f'"$pm_srun" {shlex.join(args)}'

    shape = case.shape
    tools, output, container = folder / "job", str(folder / "output" / case.name), []
    before, after = [], []
    if case.image:
        # The name is the job's: a fixed one would reuse an old image.
        container = [
            f"--container-image={pyxis_image(case.image)}",
            f"--container-name={folder.name}",
        ]
        each_node = [f"--nodes={shape.nodes}", f"--ntasks={shape.nodes}", "--ntasks-per-node=1"]
        before = ["pm_mark pulling", srun(*each_node, "--export=ALL", *container, "true")]
        remove = srun(*each_node, "enroot", "remove", "--force", f"pyxis_{folder.name}")
        after = [f"{remove} >/dev/null 2>&1 || true"]
        mounts = [f"{folder / 'output'}:/output", f"{tools}:{_MOUNT}", *slurm.mounts]
        # The image's own value of a variable wins unless it is listed.
        names = dict.fromkeys([*_environment(case), *case.cluster.env, *case.env])
        container += [
            f"--container-mounts={','.join(mounts)}",
            f"--container-env={','.join(names)}",
        ]
        tools, output = _MOUNT, case.container_output
    run = srun(
        *_tasks(case),
        "--kill-on-bad-exit=1",
        "--export=ALL",
        *container,
        *options(slurm.srun_args),
        *("/bin/sh", str(tools / "rank.sh"), str(shape.gpus_per_node), str(shape.gpus_per_process)),
        *case.argv(output=output, python="python3", workload=str(tools / "transformer.py")),
    )
    run = f"{run} && pm_status=0 || pm_status=$?"
    return [*before, "pm_mark started", run, "pm_mark stopped", *after, 'exit "$pm_status"']
