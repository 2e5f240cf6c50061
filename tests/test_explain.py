"""Causes. The lines are worded as the programs print them; the labels are model-labelled."""

import pytest

from perfmatrix.causes import CAUSES
from perfmatrix.sitrep import logs
from tests.artifacts import artifact
from tests.project import DATA

TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n'
)
OOM = "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.\n"
NCCL = (
    "XlaRuntimeError: INTERNAL: NCCL operation ncclAllReduce(a, b) failed: unhandled system error\n"
)
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2024-04-18T10:00:00 DUE TO TIME LIMIT ***\n"
)
STEPS = "".join(f"step {step}, loss: 0.{step}\n" for step in range(1, 6))


def explain(project, text, *args):
    project.write("job.log", text if isinstance(text, bytes) else text.encode())
    done = project.run("explain", "job.log", "--json", *args)
    assert done.code == (done.json["cause"] is not None)
    return done.json


@pytest.mark.parametrize("log", sorted(DATA.glob("logs/*.log")), ids=lambda path: path.name)
def test_real_crashes_get_their_cause_and_its_line(project, log):
    found = explain(project, log.read_bytes())
    assert found["cause"] == log.name.split(".")[0]
    assert log.read_text().splitlines()[found["line"] - 1].startswith(found["evidence"][:100])


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("time_limit", TIME_LIMIT),
        ("node_failure", "srun: error: Node failure on gpu-12"),
        (
            "preempted",
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2024-04-18T10:00:00 DUE TO PREEMPTION ***",
        ),
        ("cancelled", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2024-04-18T10:00:00 ***"),
        ("host_oom", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."),
        ("host_oom", "numpy.core._exceptions._ArrayMemoryError: Unable to allocate 1.2 TiB"),
        (
            "device_oom",
            "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        ),
        ("gpu_driver", "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        ("gpu_driver", "Failed to initialize NVML: Driver/library version mismatch"),
        ("container", "slurmstepd: error: pyxis: failed to import docker image"),
        ("ssh", "ci@login: Permission denied (publickey)."),
        (
            "scheduler",
            "sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified",
        ),
        ("disk", "OSError: [Errno 122] Disk quota exceeded"),
        ("compile", "XlaRuntimeError: INTERNAL: ptxas exited with non-zero error code 65280"),
        ("import", " 3: AttributeError: module 'jax.random' has no attribute 'KeyArray'"),
        ("missing_file", "/usr/bin/bash: line 1: test-pax.sh: command not found"),
        ("segfault", "srun: error: n1: task 3: Segmentation fault (core dumped)"),
        ("nan_loss", "{'loss': nan, 'epoch': 0.1}"),
        ("collective", NCCL),
        (
            "distributed_init",
            "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients.",
        ),
        ("error", "2024-04-18T10:00:00.123Z \x1b[31mKeyError: 'x'\x1b[0m\r"),
        ("unknown", "run.sh: line 7: 4242 Killed                  python train.py"),
    ],
)
def test_a_line_of_each_kind_is_recognised(project, cause, line):
    found = explain(project, f"{STEPS}{line}\n")
    assert (found["cause"], found["line"], found["infrastructure"]) == (
        cause,
        6,
        CAUSES[cause].infrastructure,
    )


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("device_oom", NCCL + TRACEBACK + OOM + NCCL),
        ("device_oom", OOM + TIME_LIMIT),
        ("time_limit", TIME_LIMIT + NCCL + "srun: error: n1: task 0: Exited with exit code 1\n"),
        ("error", NCCL + TRACEBACK + "KeyError: 'x'\n"),
        (
            "collective",
            NCCL + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n",
        ),
        ("unknown", "srun: error: n2: task 9: Killed\n" + NCCL),
        (
            "error",
            TRACEBACK
            + "ImportError: no plugin\n"
            + "starting\n" * 40
            + TRACEBACK
            + "KeyError: 'x'\n",
        ),
    ],
)
def test_the_root_cause_beats_its_consequences(project, cause, text):
    assert explain(project, text)["cause"] == cause


@pytest.mark.parametrize(
    "text",
    [
        "",
        "E external/xla/xla/stream_executor/cuda/cuda_driver.cc:266] failed call to cuInit: CUDA_ERROR_NO_DEVICE",
        "I0418 10:00:00.0 1 xla_bridge.py:660] Unable to initialize backend 'tpu': libtpu.so: No such file or directory",
        "WARNING: could not import apex: ModuleNotFoundError: No module named 'apex'",
        "+ echo 'Segmentation fault' > expected.txt",
        "abort_on_nan_loss: True\nbest_loss: inf\neval_loss: nan",
        f"Exception ignored in: <function f>\n{TRACEBACK}OSError: [Errno 9] Bad file descriptor",
        f"{TRACEBACK}FileNotFoundError: no checkpoint yet\n{STEPS}",
        f"step 0, loss: nan\n{STEPS}",
        *(path.read_text() for path in sorted(DATA.glob("runs/*/*.log"))),
    ],
    ids=lambda text: text[:30],
)
def test_a_healthy_log_has_no_cause(project, text):
    assert explain(project, text)["cause"] is None


def test_exit_codes_start_ups_and_tuning_time_are_told(project):
    start = "".join(
        f"INFO: Added key: store_based_barrier_key:2 to store for rank: {rank}\n"
        for rank in range(2)
    )
    tune = "SingleProcess AUTOTUNE takes 1.25 seconds\n"
    found = explain(
        project, start * 3 + tune * 2 + "srun: error: node1: task 0: Exited with exit code 2\n"
    )
    assert found["observations"] == [
        "task 0 on node1 exited 2",
        "2 ranks started up 3 times and logged no step",
        "2 autotune passes took 2.5 s",
    ]


def test_a_line_is_found_beyond_a_line_of_many_blocks(project, monkeypatch):
    monkeypatch.setattr(logs, "BLOCK_BYTES", 1000)
    found = explain(project, b"\xff" * 100_000 + b"\n" + b"fine\n" * 999 + OOM.encode())
    assert (found["cause"], found["line"]) == ("device_oom", 1001)


def test_a_manifests_own_rule_comes_first(project):
    project.manifest("""
        rules: [{cause: dataset, regex: 'bucket \\w+ is busy', hint: Ask storage., infrastructure: yes}]
        suites: {s: {command: [x], cases: [{}]}}
        """)
    artifact(project, state="FAILED", log=(text := f"one\nbucket c4 is busy\n{OOM}"))
    for found in (project.sitrep().case, explain(project, text, "--manifest", "perf.yaml")):
        assert [found[key] for key in ("cause", "line", "hint", "infrastructure")] == [
            "dataset",
            2,
            "Ask storage.",
            True,
        ]
