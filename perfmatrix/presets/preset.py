"""What a preset provides, and the parts that several of them share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from perfmatrix.metric import Metric, Source
from perfmatrix.plan import Shape

# A number as Python prints it.
NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|(?i:nan|inf))"


def mesh_name(shape: Shape) -> str:
    return f"{shape.mesh}_single_process" if shape.processes == "single" else str(shape.mesh)


@dataclass(frozen=True, slots=True)
class Preset:
    command: Callable[[Shape], list[str]]
    # Defaults. A param whose default is a number takes only whole numbers from 1.
    params: Mapping[str, int | str]
    metrics: tuple[Metric, ...]
    case_name: Callable[[Shape], str] = mesh_name
    # The params whose product is the number of training steps.
    step_params: tuple[str, ...] = ("steps",)
    # Yields (message, help) for each reason why `command` could not run this shape.
    check: Callable[[Shape, Mapping[str, int]], Iterable[tuple[str, str]]] = lambda *_: ()
    # Reported beside the metrics, never gated.
    compile_time: Metric | None = None
    throughput: Metric | None = None
    # Whether `step_times` in a JAX-Toolbox baseline holds steps per second, despite its name.
    toolbox_rate: bool = False


def step_time(*sources: Source, warmup: int = 1) -> Metric:
    return Metric("step_time", sources, unit="s", summary="steady", warmup=warmup)


def loss(*sources: Source, floor: float = 1e-6) -> Metric:
    return Metric("loss", sources, summary="last", tolerance=0.1, floor=floor, curve=True)


def toolbox_command(script: str, shape: Shape) -> list[str]:
    """JAX-Toolbox's test-pax.sh and test-maxtext.sh take the same flags."""
    flags = """
        --output $output --dtype $dtype --batch-per-gpu $batch_per_gpu --steps $steps
        --pipeline-parallel $pp --data-parallel $dp --fsdp $fsdp --tensor-parallel $tp
        --nodes $nodes
    """
    return [script, *flags.split(), *(["--multiprocess"] if shape.process_count > 1 else [])]
