name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: Lint and test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    # The test cluster is Debian's Slurm, and needs namespaces of its own.
    container:
      image: mambaorg/micromamba:2-debian12-slim
      options: --privileged --user root
    steps:
      - run: apt-get update && apt-get install --yes ca-certificates git python3-venv
      - uses: actions/checkout@11d5960a326750d5838078e36cf38b85af677262 # v4.4.0
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run
