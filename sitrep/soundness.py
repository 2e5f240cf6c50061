"""What can be wrong with a run that exited 0."""

import math

from perfmatrix.causes import Diagnosis
from perfmatrix.sitrep.measure import Measurement


def invalid_metric(measurement: Measurement) -> Diagnosis | None:
    bad = {
        name: one
        for name, one in measurement.readings.items()
        if one.metric.required and one.problem
    }
    for name, one in bad.items():
        if "loss" in name.lower() and one.value is not None and not math.isfinite(one.value):
            return Diagnosis.of("nan_loss", f"{name}: {one.problem}")
    return next(
        (Diagnosis.of("no_metrics", f"{name}: {one.problem}") for name, one in bad.items()), None
    )


def stopped_short(measurement: Measurement, steps: int | None) -> Diagnosis | None:
    """A run is short if another point was due before its last step."""
    numbered = [
        one.points for one in measurement.readings.values() if one.series and one.series.numbered
    ]
    if not (steps and numbered):
        return None
    logged = [step for step, _ in max(numbered, key=lambda points: points[-1][0])]
    interval = logged[-1] - logged[-2] if len(logged) > 1 else max(logged[-1], 1)
    may_count_from_zero = logged[0] == 0 or interval == 1
    if steps - logged[-1] < interval + may_count_from_zero:
        return None
    return Diagnosis.of("no_metrics", f"the run stopped short, at step {logged[-1]} of {steps}")
