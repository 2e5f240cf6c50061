# yaml-language-server: $schema=../../generator/manifest.schema.json
# Real Pax, from PyPI, on virtual CPU devices. Run it from the root of the repository, with a
# `python` that has Pax on PATH; `make test-pax` installs one and does that.
version: 1
name: pax-cpu

github:
  install: {path: .}

suites:
  pax:
    framework: pax  # for the case names and the metrics; the command is our own
    command:
      - python
      - -m
      - paxml.main
      - --fdl_config=tiny_pax.Tiny
      - --fdl.ICI_MESH_SHAPE=[$dp,$fsdp,$tp]
      - --fdl.STEPS=$steps
      - --job_log_dir=$output
      - --enable_checkpoint_saving=False
      - --alsologtostderr
    env: {PYTHONPATH: examples/pax-cpu, JAX_PLATFORMS: cpu, NO_GCE_CHECK: "true"}
    params: {steps: 60, batch_per_gpu: 2}
    time_limit: 10m
    metrics:
      step_time: {tolerance: 200%}  # a shared CPU is this noisy
    cases:
      - {dp: 1, processes: single}
      - {dp: 2, fsdp: 2, tp: 2, processes: single}
