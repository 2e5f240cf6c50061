"""MaxText, through JAX-Toolbox's test-maxtext.sh."""

from functools import partial

from perfmatrix.metric import EventTag, LogPattern, Metric
from perfmatrix.presets.preset import NUMBER, Preset, loss, step_time, toolbox_command

# `<run name>/tensorboard/<run name>`, and in 2024 `logdir/tensorboard`.
TRAINING = r"(.*/)?tensorboard(/[^/]+)?"
WARMUP = 2


def _sources(tag: str, label: str) -> tuple[EventTag, LogPattern]:
    line = rf"completed step: (?P<step>\d+),(?:.*?,)? {label}: (?P<value>{NUMBER})"
    return EventTag(tag, TRAINING), LogPattern(line)


PRESET = Preset(
    command=partial(toolbox_command, "test-maxtext.sh"),
    params={"steps": 10, "batch_per_gpu": 2, "dtype": "bfloat16"},
    metrics=(
        step_time(*_sources("perf/step_time_seconds", "seconds"), warmup=WARMUP),
        loss(*_sources("learning/loss", "loss"), floor=1.8e-3),  # JAX-Toolbox's final bound
    ),
    throughput=Metric(
        "throughput",
        _sources("perf/per_device_tokens_per_sec", "Tokens/s/device"),
        unit="tokens/s/GPU",
        summary="steady",
        warmup=WARMUP,
    ),
)
