"""Every shipped workflow, under the linters that its users run."""

import shutil
import subprocess

import pytest

from tests.project import PATH, ROOT, tool

pytestmark = pytest.mark.slow

EVERYTHING = f"""github:
  install: {{git: "https://github.com/acme/perfmatrix", commit: {"a" * 40}}}
  runs_on: [self-hosted, linux]
  pull_request: true
  drift_check: true
  regenerate: {{secret: WORKFLOW_TOKEN}}
"""


def assert_clean(*paths):
    assert paths
    for linter in (
        [tool("actionlint"), "-shellcheck", tool("shellcheck")],
        [tool("zizmor"), "--offline", "--no-config", "--strict-collection"],
        [tool("check-jsonschema"), "--builtin-schema", "vendor.github-workflows"],
    ):
        done = subprocess.run([*linter, *paths], capture_output=True, text=True, env={"PATH": PATH})
        assert done.returncode == 0, done.stdout + done.stderr
    assert not any(
        "zizmor:" in path.read_text() or "shellcheck" in path.read_text() for path in paths
    )


@pytest.mark.parametrize("runtime", ["node20", "node24"])
def test_the_workflows_of_every_shipped_manifest_have_no_finding(project, runtime):
    for path in [*ROOT.glob("manifests/*.yaml"), *ROOT.glob("examples/*/*.yaml")]:
        shutil.copy(path, project.root)
    for framework in ("jax", "pax", "t5x", "maxtext", "custom"):
        for backend in ("local", "slurm"):
            project.run(
                "init",
                f"{framework}-{backend}.yaml",
                "--framework",
                framework,
                "--backend",
                backend,
            )
    everything = project.read("reference.yaml").replace(
        "github:\n  install: {path: .}\n", EVERYTHING
    )
    everything = everything.replace("name: xla", "name: all").replace(
        "report:\n", "report:\n  history: perf\n"
    )
    project.write(
        "everything.yaml",
        everything.replace("build:\n", "build:\n  login: {user: ci, token: {secret: REGISTRY}}\n"),
    )
    manifests = list(project.root.glob("*.yaml"))
    for path in manifests:
        path.write_text(
            path.read_text().replace("\ngithub:\n", f"\ngithub:\n  runtime: {runtime}\n")
        )
    assert project.run("generate", *manifests).code == 0
    workflows = list(project.root.glob(".github/workflows/*"))
    assert len(workflows) == len(manifests) + 1
    assert project.run("audit", ".", "--runtime", runtime).code == 0
    assert_clean(*workflows)


def test_our_own_workflows_and_action_have_no_finding():
    assert_clean(*ROOT.glob(".github/workflows/*"))
    subprocess.run([tool("zizmor"), "--offline", ROOT / "action.yml"], check=True)
    subprocess.run(
        [
            tool("check-jsonschema"),
            "--builtin-schema",
            "vendor.github-actions",
            ROOT / "action.yml",
        ],
        check=True,
    )
