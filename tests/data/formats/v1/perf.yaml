version: 1
name: perf
suites:
  jax:
    framework: jax
    params: {steps: 5}
    metrics: {step_time: {tolerance: 10%}}
    cases: [{dp: 2, processes: single}]
