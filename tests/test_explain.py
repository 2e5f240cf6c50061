"""Causes. The lines are worded as the programs print them; the labels are model-labelled."""

import re
import subprocess
from pathlib import Path

import pytest

from perfmatrix.causes import CAUSES, Diagnosis
from perfmatrix.sitrep import logs
from tests.artifacts import artifact
from tests.project import BIN, DATA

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
        ("unknown", "run.sh: line 7: 4242 Killed python train.py"),
        ("node_failure", "salloc: Prolog failure on node n1"),
        ("scheduler", "srun: error: Task launch for StepId=7.0 failed on node n1: No such process"),
        ("ssh", "Connection closed by 192.0.2.1 port 22"),
        ("ssh", 'Load key "id": error in libcrypto'),
        ("container", 'error: Warning: SPANK plugin "pyxis" option "container-image" not found'),
        ("gpu_driver", "nvidia-container-cli: initialization error: nvml error: driver not loaded"),
        ("gpu_driver", "RuntimeError: Unable to initialize backend 'cuda': INTERNAL: no luck"),
        ("import", "RuntimeError: Unable to initialize backend 'cuda': Mismatched PJRT plugin"),
        (
            "host_oom",
            "ERROR: Unexpected bus error. This might be caused by insufficient shared memory (shm).",
        ),
        ("disk", "OSError: [Errno 5] Input/output error"),
        (
            "mesh",
            "AssertionError: Number of slices 1 does not match the product of the DCN parallelism 2",
        ),
        ("compile", "F0418 10:00:00.0 1 layout_assignment.cc:9] Check failed: ok"),
        (
            "compile",
            "JaxRuntimeError: RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 9",
        ),
        ("collective", "n1:1:2 [0] NCCL WARN NET/OFI Request 0x1 completed with error. RC: 5."),
        ("collective", "RuntimeError: NCCL Error 2: run with NCCL_DEBUG=INFO for details"),
        ("nan_loss", "FloatingPointError: Loss became infinite or NaN at iteration=9!"),
        ("segfault", "malloc_consolidate(): invalid chunk size"),
        ("error", "errors_impl.NotFoundError: Key decoder/bias not found in checkpoint"),
        ("error", "[1,3]<stderr>:KeyError: 'x'"),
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
        ("collective", NCCL + "Fatal Python error: Aborted\n"),
        (
            "disk",
            "slurmstepd: error: pyxis: failed to import docker image\n"
            "slurmstepd: error: pyxis:     Write failed because No space left on device\n",
        ),
        ("error", f"run.sh: line 2: nvtop: command not found\n{TRACEBACK}KeyError: 'x'\n"),
        (
            "device_oom",
            "XlaRuntimeError: UNKNOWN: Failed to determine best cudnn convolution algorithm for:\n"
            "Original error: RESOURCE_EXHAUSTED: Failed to allocate request for 8MiB\n",
        ),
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
        f"{TRACEBACK}{OOM}Retrying with batch size 4\n{STEPS}",
        "run.sh: line 2: nvtop: command not found\n" + "working\n" * 40,
        "slurmstepd: error: Exceeded step memory limit at some point.",
        "slurmstepd: error: unable to create cgroup 'job_7' : No space left on device",
        f"{TRACEBACK}OSError: [Errno 16] Device or resource busy: '.nfs0001'",
        f"Jax plugin configuration error: Exception when calling initialize()\n{TRACEBACK}"
        "RuntimeError: operation cuInit(0) failed: CUDA_ERROR_NO_DEVICE",
        "Exception ignored in: <function f>\n" * 2 + f"{TRACEBACK}OSError: closed\n" * 2,
        "n1:1:2 [0] NCCL WARN Failed to open libibverbs.so[.1]",
        "Error: 0.023",
        f"ERROR: could not reach the metrics server\n{STEPS}",
        "ERROR: could not reach the metrics server\n" + "working\n" * 40,
        f"{STEPS}Training finished.\nE0418 10:00:00.0 1 client.cc:9] Failed to close the channel",
        "E0418 10:00:00.0 1 rendezvous.cc:9] This thread has been waiting and may be stuck. Error",
        "validation error: 0.12\nlast error: None",
        f"{STEPS}E0418 10:00:00.0 1 python_hooks.cc:9] Can't import tensorflow.python.profiler",
        *(path.read_text() for path in sorted(DATA.glob("runs/*/*.log"))),
    ],
    ids=lambda text: text[:30],
)
def test_a_healthy_log_has_no_cause(project, text):
    assert explain(project, text)["cause"] is None


@pytest.mark.parametrize(
    ("cause", "line"),
    [("device_oom", OOM), ("segfault", "Fatal Python error: Segmentation fault\n")],
)
def test_a_rank_that_died_counts_though_others_train_on(project, cause, line):
    found = explain(project, STEPS + line + STEPS * 20 + NCCL)
    assert (found["cause"], found["line"]) == (cause, 6)


@pytest.mark.parametrize(
    ("cause", "frame", "line"),
    [
        ("mesh", "create_device_mesh", "AssertionError"),
        ("compile", "backend_compile", "jax.errors.JaxRuntimeError: UNIMPLEMENTED: no such op"),
        ("distributed_init", "init_process_group", "RuntimeError: Connection reset by peer"),
        ("error", "load", "ValueError: skipping layers is not supported"),
    ],
)
def test_the_traceback_says_what_the_message_does_not(project, cause, frame, line):
    text = f'{TRACEBACK}  File "lib.py", line 3, in {frame}\n    call()\n{line}\n'
    assert explain(project, text)["cause"] == cause


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("mesh", "ValueError: shard_map requires a non-empty mesh."),
        ("mesh", "AssertionError: 6 heads are not a multiple of the 4 devices"),
        ("device_oom", "RuntimeError: could not allocate 9 GiB for the workspace"),
        ("host_oom", "RuntimeError: failed to allocate 9 GiB of pinned memory"),
        ("collective", "RuntimeError: all-reduce did not finish"),
        ("distributed_init", "RuntimeError: Failed to recognize coordinator address x"),
        ("compile", "ValueError: Cannot lower jaxpr with verifier errors."),
        ("gpu_driver", "RuntimeError: no usable GPU was found"),
        ("missing_file", "ValueError: /data/c4 is not a directory."),
        ("import", "ValueError: JAX requires ml_dtypes version 0.5 or newer"),
        ("nan_loss", "RuntimeError: gradients are not finite"),
        ("disk", "RuntimeError: the file system is full"),
        ("error", "TypeError: step() got an unexpected keyword argument 'mesh'"),
        ("error", "RuntimeError: tensorflow/compiler/xla/client.cc:9: no luck"),
        ("error", "ValueError: bad header in /opt/nccl/mesh.yaml"),
    ],
)
def test_an_unfamiliar_exception_is_known_by_its_words(project, cause, line):
    assert explain(project, f"{TRACEBACK}{line}\n")["cause"] == cause


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("error", "FATAL: giving up"),
        ("error", "x: error: *** STEP 7.0 ON n1 CANCELLED AT 10:00 DUE TO TASK FAILURE ***"),
        ("error", "[10:00:00] launcher | error: bad option"),
        ("error", "E0418 10:00:00.0 1 main.cc:9] Could not parse the options"),
        ("error", "Traceback (most recent call last):"),
        ("error", f"{TRACEBACK}StopIteration"),
        ("error", 'w3 |   File "a.py", line 1, in f\nw3 |     g()\nw3 | lib.GaveUp: no'),
        ("container", "slurmstepd: error: pyxis: --container-image: argument required"),
        ("scheduler", "sbatch: error: Unable to open file job.sh"),
        ("collective", "n1:1:2 [0] NCCL WARN Bootstrap : no socket interface found"),
        ("cancelled", "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2024-04-18T10:00:00 ***"),
    ],
)
def test_an_error_of_any_shape_counts_when_it_is_the_last_thing_said(project, cause, text):
    found = explain(project, f"{STEPS}{text}\ncleaning up\n")
    assert (found["cause"], found["line"]) == (cause, 6 + text.count("\n"))


@pytest.mark.parametrize(
    ("cause", "line", "before"),
    [
        ("missing_file", 1, "cp: cannot stat 'vocab': No such file or directory"),
        ("error", 2, "error: *** STEP 7.0 ON n1 CANCELLED AT 2024-04-18T10:00:00 ***"),
    ],
)
def test_the_last_error_explains_an_exit(project, cause, line, before):
    exits = "srun: error: n1: task 0: Exited with exit code 1\n" * 50
    found = explain(project, f"{before}\n{exits}")
    assert (found["cause"], found["line"]) == (cause, line)


@pytest.mark.parametrize(
    ("cause", "then"),
    [
        (None, f"Restoring checkpoint 100\n{STEPS}"),
        (None, f"{STEPS}Training finished.\n"),
        ("device_oom", f"Restoring checkpoint 100\n{STEPS}{OOM}"),
        ("preempted", STEPS),  # ranks train on until the signal reaches them
        ("preempted", "Restoring checkpoint 100\n"),
    ],
)
def test_a_requeued_job_is_judged_by_its_last_attempt(project, cause, then):
    requeue = TIME_LIMIT.replace("TIME LIMIT", "JOB REQUEUE")
    assert explain(project, STEPS + requeue + NCCL + then)["cause"] == cause


@pytest.mark.parametrize(
    ("cause", "file", "frame", "line"),
    [
        ("mesh", "jax/_src/mesh.py", "__new__", "AssertionError"),
        ("distributed_init", "jax/_src/distributed.py", "initialize", "KeyError: 'SLURM_NTASKS'"),
        ("import", "flax/core.py", "<module>", "TypeError: f() takes 1 argument"),
        ("error", "flax/core.py", "apply", "TypeError: f() takes 1 argument"),
    ],
)
def test_so_does_the_file_that_raised(project, cause, file, frame, line):
    where = f'  File "/lib/site-packages/{file}", line 3, in {frame}\n    f()\n'
    text = TRACEBACK.replace("main()", "import lib") + where + line
    assert explain(project, text)["cause"] == cause


def test_an_ignored_exception_does_not_hide_a_later_one(project):
    text = "Exception ignored in: <function f>\n" + "working\n" * 200 + TRACEBACK + "KeyError: 'x'"
    assert explain(project, text)["cause"] == "error"


def test_the_manual_lists_every_cause_with_its_fault_and_retry():
    page = (Path(__file__).parents[1] / "docs/causes.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*\| (infrastructure|product|not known) \| (\w+)", page, re.M)
    assert {name: (fault, retried == "yes") for name, fault, retried in rows} == {
        name: (Diagnosis.of(name, "").at_fault, cause.retried) for name, cause in CAUSES.items()
    }


def test_an_exception_is_the_evidence_though_other_ranks_trained_until_its_rank_exited(project):
    found = explain(
        project,
        f"{TRACEBACK}KeyError: 'x'\n{STEPS}srun: error: n1: task 3: Exited with exit code 1\n",
    )
    assert (found["cause"], found["evidence"]) == ("error", "KeyError: 'x'")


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


def test_a_log_may_come_through_a_pipe():
    done = subprocess.run(
        [BIN / "perfmatrix", "explain", "/dev/stdin"],
        input=f"compiled in 2.5 s\n{OOM}",
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("device_oom")
    assert "seen: 1 compilation took 2.5 s" in done.stdout


def test_a_line_is_found_beyond_a_line_of_many_blocks(project, monkeypatch):
    monkeypatch.setattr(logs, "BLOCK_BYTES", 1000)
    found = explain(project, b"\xff" * 100_000 + b"\n" + b"fine\n" * 999 + OOM.encode())
    assert (found["cause"], found["line"]) == ("device_oom", 1001)


def test_the_evidence_is_the_part_of_a_very_long_line_that_matters(project):
    assert "Out of memory" in explain(project, "x" * 100_000 + " " + OOM)["evidence"]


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
