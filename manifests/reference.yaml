# yaml-language-server: $schema=../generator/manifest.schema.json
# The 22 multi-GPU cases of NVIDIA/JAX-Toolbox's nightly run of April 2024.
version: 1
name: xla-jax-perf

github:
  install: {path: .}
  schedule: "30 9 * * *"
  environment: cluster

clusters:
  dgx:
    backend: slurm
    gpus_per_node: 8
    max_nodes: 2
    exclusive: true
    workdir: /nfs/cluster
    ssh:
      host: {var: SLURM_LOGIN_HOST}
      user: {var: SLURM_LOGIN_USER}
      key: {secret: SSH_PRIVATE_KEY}
      known_hosts: {var: SSH_KNOWN_HOSTS}

suites:
  pax:
    framework: pax
    cluster: dgx
    image: ghcr.io/nvidia/upstream-pax:latest
    artifact_prefix: PAXML
    time_limit: 30m
    params: {steps: 500, batch_per_gpu: 4}
    cases:
      - {dp: 8, processes: single}
      - {fsdp: 2, tp: 4, processes: single}
      - {dp: [1, 8, 16]}
      - {fsdp: 8}
      - {dp: 2, tp: [1, 2], pp: 4}
      - {dp: 4, tp: 2}
      - dp: 8
        processes: single
        name: 8DP1FSDP1TP1PP_eval
        args: [--evaluate]
        metrics: {step_time: null, loss: null}

  t5x:
    framework: t5x
    cluster: dgx
    image: ghcr.io/nvidia/upstream-t5x:latest
    artifact_prefix: T5X
    time_limit: 30m
    params: {epochs: 7, steps_per_epoch: 100, batch_per_gpu: 32}
    cases:
      - {gpus: [1, 2, 4, 8], processes: single}
      - {nodes: [1, 2], gpus_per_node: [1, 2, 4, 8]}
