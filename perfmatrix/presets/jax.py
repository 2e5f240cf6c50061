"""The built-in workload: launcher/workloads/transformer.py."""

from collections.abc import Iterator, Mapping

from perfmatrix.metric import JsonField, LogPattern, Metric
from perfmatrix.plan import Shape
from perfmatrix.presets.preset import NUMBER, Preset, loss, step_time


def _sources(field: str) -> tuple[JsonField, LogPattern]:
    line = rf"\bstep (?P<step>\d+)\b.* {field} (?P<value>{NUMBER})"
    return JsonField("metrics.jsonl", field), LogPattern(line)


def _command(shape: Shape) -> list[str]:
    return """
        $_python $_workload --output $output --processes $process_count
        --dp $dp --fsdp $fsdp --tp $tp --pp $pp --steps $steps --global-batch $global_batch
        --layers $layers --width $width --heads $heads --seq-len $seq_len --vocab $vocab
        --dtype $dtype
    """.split()  # noqa: SIM905


def _check(shape: Shape, params: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    mesh = shape.mesh
    for name, divisor, parts in (
        ("global_batch", "dp x fsdp", mesh.dp * mesh.fsdp),
        ("layers", "pp", mesh.pp),
        ("heads", "tp", mesh.tp),
        ("width", "fsdp", mesh.fsdp),
        ("width", "heads", params["heads"]),
    ):
        if (size := params[name]) % parts:
            yield (
                f"{name} is {size}, which does not divide by {divisor} = {parts}",
                f"set params.{name} to a multiple of {parts}, such as {size + -size % parts}",
            )
    if params["steps"] < 3:
        yield (
            "a steady step time needs a warm-up step and two more",
            "set params.steps to 3 or more",
        )


PRESET = Preset(
    command=_command,
    params={
        "steps": 20,
        "batch_per_gpu": 4,
        "layers": 4,
        "width": 64,
        "heads": 8,
        "seq_len": 32,
        "vocab": 256,
        "dtype": "float32",
    },
    metrics=(step_time(*_sources("step_time")), loss(*_sources("loss"))),
    check=_check,
    compile_time=Metric("compile_time", (LogPattern(rf"\bcompiled in ({NUMBER}) s"),)),
    throughput=Metric(
        "throughput", _sources("tokens_per_second_per_device"), "tokens/s/GPU", summary="steady"
    ),
)
