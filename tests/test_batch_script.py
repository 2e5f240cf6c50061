"""What is sent to Slurm, as `--dry-run` shows it."""

import subprocess

import pytest

from tests.project import ROOT, tool


def script(project, cluster="", suite=""):
    project.manifest(f"""
        clusters: {{c: {{backend: slurm, gpus_per_node: 8, workdir: /w, {cluster}}}}}
        suites: {{s: {{framework: jax, cluster: c, cases: [{{dp: 16, processes: per-node}}], {suite}}}}}
        """)
    done = project.run("run", "perf.yaml", "--dry-run", env={"TOKEN": "s3cret", "QUEUE": "gpu"})
    assert done.code == 0, done.err
    assert not (project.root / "results").exists()
    return done.out


def test_every_option_becomes_a_directive(project):
    options = (
        "partition: {var: QUEUE}, account: ml, qos: high, constraint: a100|h100, exclusive: yes"
    )
    text = script(
        project,
        f"{options}, sbatch_args: ['--comment=a #1'], srun_args: [--label]",
        "time_limit: 90s",
    )
    directives = [
        line.removeprefix("#SBATCH ") for line in text.splitlines() if line.startswith("#SBATCH")
    ]
    assert directives[:12] == [
        *("--nodes=2", "--ntasks=2", "--ntasks-per-node=1", "--gpus-per-node=8", "--time=2"),
        *(
            "--partition=gpu",
            "--account=ml",
            "--qos=high",
            '"--constraint=a100|h100"',
            "--exclusive",
        ),
        *("--deadline=now+72minutes", '"--comment=a #1"'),
    ]
    assert " --label /bin/sh " in text
    assert "--container" not in text


@pytest.mark.parametrize(
    ("image", "pyxis"),
    [
        ("ghcr.io/org/img:tag", "ghcr.io#org/img:tag"),
        ("ghcr.io#org/img:tag", "ghcr.io#org/img:tag"),
        ("ghcr.io/org/img@sha256:abc", "ghcr.io#org/img:sha256:abc"),
        ("docker://host:5000/img:tag@sha256:abc", "host:5000#img:sha256:abc"),
        ("docker.io/library/ubuntu", "library/ubuntu"),
        ("nvidia/cuda:12.4", "nvidia/cuda:12.4"),
        ("./image.sqsh", "./image.sqsh"),
    ],
)
def test_an_image_is_written_in_the_form_that_enroot_3_and_4_share(project, image, pyxis):
    text = script(project, suite=f"image: '{image}'")
    assert f"--container-image={pyxis} " in text.replace("'", "")


def test_no_secret_is_in_the_script(project):
    text = script(
        project,
        "registry: {user: ci, token: {secret: TOKEN}}",
        "image: r.io/a, env: {A: {secret: TOKEN}}",
    )
    assert "ENROOT_CONFIG_PATH" in text
    assert "s3cret" not in text


@pytest.mark.slow
def test_the_scripts_pass_shellcheck(project):
    project.write("batch.sh", script(project, suite="image: r.io/a, env: {A: {secret: TOKEN}}"))
    # SC2154: pm_status is set inside the trap that reads it.
    assert (
        subprocess.run(
            [tool("shellcheck"), "-eSC2154", "batch.sh", ROOT / "launcher/slurm/rank.sh"]
        ).returncode
        == 0
    )
