"""Pax, through JAX-Toolbox's test-pax.sh."""

from functools import partial

from perfmatrix.metric import EventTag, LogPattern, Metric
from perfmatrix.presets.preset import NUMBER, Preset, loss, step_time, toolbox_command

TRAINING = r"(.*/)?summaries/train"

PRESET = Preset(
    command=partial(toolbox_command, "test-pax.sh"),
    params={"steps": 500, "batch_per_gpu": 4, "dtype": "bfloat16"},
    metrics=(
        step_time(
            EventTag("Steps/sec", TRAINING, rate=True),
            LogPattern(
                rf"step = (?P<step>\d+), loss= \S+ steps/sec (?P<value>{NUMBER})", rate=True
            ),
            LogPattern(rf"steps/sec: ({NUMBER})", rate=True),
        ),
        loss(
            EventTag("loss", TRAINING),
            LogPattern(rf"step_i: (?P<step>\d+), training loss: (?P<value>{NUMBER})"),
            floor=1.8e-6,  # JAX-Toolbox's bound on the final loss
        ),
    ),
    compile_time=Metric(
        "compile_time",
        (LogPattern(rf"Finished XLA compilation of \S+ in ({NUMBER}) sec"),),
        summary="sum",
    ),
    toolbox_rate=True,
)
