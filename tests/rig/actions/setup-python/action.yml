name: setup-python stand-in
description: >-
  Gives the job a Python of its own. With RIG_SITE_PACKAGES the dependencies are there already.
  With RIG_PERFMATRIX so is perfmatrix, and pip does nothing, which saves minutes over a hundred jobs.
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
        site=$(echo "$RUNNER_TEMP"/python/lib/*/site-packages)
        echo "$RIG_SITE_PACKAGES" >"$site/rig.pth"
        if [ -n "$RIG_PERFMATRIX" ]; then
          touch "$site/pip.py"
          ln -sf "$RIG_PERFMATRIX" "$RUNNER_TEMP/python/bin/"
        fi
        echo "$RUNNER_TEMP/python/bin" >>"$GITHUB_PATH"
