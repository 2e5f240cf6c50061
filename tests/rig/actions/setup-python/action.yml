name: setup-python stand-in
description: >-
  Gives the job a Python of its own. With RIG_SITE_PACKAGES the dependencies are there already,
  which saves installing them in each of a hundred jobs.
inputs:
  python-version: {required: true}
  update-environment: {default: "true"}
outputs:
  python-path:
    value: ${{ runner.temp }}/python/bin/python
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        "$RIG_PYTHON" -m venv ${RIG_SITE_PACKAGES:+--without-pip} "$RUNNER_TEMP/python"
        for site in "$RUNNER_TEMP"/python/lib/*/site-packages; do echo "$RIG_SITE_PACKAGES" >"$site/rig.pth"; done
        echo "$RUNNER_TEMP/python/bin" >>"$GITHUB_PATH"
