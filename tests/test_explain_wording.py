"""More wording for test_explain.py: whole families of messages, and their healthy look-alikes."""

import pytest

from tests.test_explain import NCCL, OOM, STEPS, TRACEBACK, explain

EXIT = "srun: error: n1: task 3: Exited with exit code 1\n"


def raised(file, call, line, frame="f"):
    return f'{TRACEBACK}  File "{file}", line 3, in {frame}\n    {call}\n{line}\n'


def labelled(label, text):
    return "".join(label + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("host_oom", "Memory cgroup out of memory: Killed process 9 (python)"),
        ("host_oom", "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error."),
        ("disk", "OSError: 4096 requested and 0 written"),
        ("disk", "RuntimeError: [enforce fail at inline_container.cc:9] . unexpected pos 7 vs 5"),
        ("disk", "OSError: [Errno 121] Remote I/O error"),
        ("container", "[ERROR] /etc/hooks.d/98-nvidia.sh exited with return code 1"),
        ("container", "[INFO] Querying registry for permission grant\ncurl: (6) no such host"),
        ("error", "curl: (6) no such host"),
        ("import", "INTERNAL: RET_CHECK failure (xla/service/gpu/a.cc:9) dnn != nullptr"),
        ("import", "RuntimeError: no kernel image is available for execution on the device"),
        ("import", "AttributeError: Unrecognized config option: jax_spmd_mode"),
        ("compile", "XlaRuntimeError: UNIMPLEMENTED: ptxas too old. Falling back to the driver."),
        ("compile", "RuntimeError: failed to get PTX kernel from module: named symbol not found"),
        ("import", "OSError: lib.so: Symbol not found: _f"),
        ("compile", "No PTX compilation provider is available."),
        ("error", "XlaRuntimeError: INTERNAL: no luck; annotation: XlaModule:#hlo_module=jit_f#"),
        ("mesh", "RuntimeError: Fetching value for `jax.Array` that spans non-addressable devices"),
        ("mesh", "ValueError: Expected 4 per-device arrays, but got 8"),
        ("collective", "n1:1:2 [0] NCCL WARN NET/IB: Got completion from peer n2 with status=12"),
        ("mesh", "AssertionError: Engine world size (2) != Runtime world size (1)"),
        ("compile", "LLVM Fatal Error while compiling target binary for module: jit_f"),
        ("compile", "jax.errors.JaxRuntimeError: INTERNAL: No reference output found!"),
        (
            "compile",
            "INTERNAL: Failed to load in-memory CUBIN\njax.errors.SimplifiedTraceback: For simplicity",
        ),
        ("container", "error from registry: Incorrect Repository Format"),
        ("gpu_driver", "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system."),
        ("nan_loss", "ValueError:Outputs are NaN"),
        ("preempted", "WARNING - Caught signal SIGUSR2 on n1: this job is preempted."),
        ("node_failure", "PRTE has lost communication with a remote daemon."),
        ("distributed_init", "ValueError: num_processes must be a positive int."),
        (
            "missing_file",
            "OSError: Can't load tokenizer. Make sure 'x' is the correct path to a dir",
        ),
        ("nan_loss", "step 6, total_loss: nan"),
        ("nan_loss", "step 6, loss: Array(nan, dtype=float32)"),
    ],
)
def test_the_wording_gives_the_cause(project, cause, line):
    assert explain(project, f"{STEPS}{line}\n")["cause"] == cause


@pytest.mark.parametrize(
    "text",
    [
        "E0418 10:00:00.0 1 meta_optimizer.cc:9] layout failed: INVALID_ARGUMENT: no such size",
        "10:00:00.0: E xla/service/gpu/conv_algorithm_picker.cc:9] Resource exhausted: no allocation",
        "E0418 10:00:00.0 1 a.cc:9] failed to allocate 3G (9 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY",
        "E0418 10:00:00.0 1 cuda_executor.cc:9] Could not get kernel mode driver version",
        f"Error in atexit._run_exitfuncs:\n{TRACEBACK}OSError: closed",
        f"{TRACEBACK}KeyError: '/psm_1a2b'",
        "n1:1:2 [0] NCCL WARN NET/IB : Got async event : client reregistration",
        "step 0, total_loss: nan\n" + STEPS.replace("loss", "total_loss"),
        " 3: + echo 'Segmentation fault'",
    ],
    ids=lambda text: text[:30],
)
def test_a_look_alike_is_healthy(project, text):
    assert explain(project, text)["cause"] is None


def test_a_part_of_xla_that_carries_on_after_errors_can_still_abort(project):
    line = "F0418 10:00:00.0 1 gemm_fusion_autotuner.cc:9] Non-OK-status: executable.status()"
    assert explain(project, line)["cause"] == "compile"


KEYWORD = "TypeError: jit() got an unexpected keyword argument 'axes'"


@pytest.mark.parametrize(
    ("cause", "file", "call", "line"),
    [
        ("import", "/site-packages/flax/a.py", "jit(f, axes=axes)", KEYWORD),
        ("error", "/site-packages/flax/a.py", "jit(f, **kwargs)", KEYWORD),
        ("error", "model.py", "jit(f, axes=axes)", KEYWORD),
        ("compile", "jax/_src/pallas/core.py", "g()", "RuntimeError: Expected a tiled memref"),
        ("mesh", "t5x/partitioning.py", "g()", "AssertionError"),
        ("mesh", "train.py", "assert batch % len(jax.devices()) == 0", "AssertionError"),
        ("error", "train.py", "assert steps > 0", "AssertionError"),
        ("distributed_init", "lib.py", "TCPStore(host)", "RuntimeError: No route to host"),
        ("error", "lib.py", "get(url)", "RuntimeError: No route to host"),
    ],
)
def test_the_last_frame_gives_the_cause(project, cause, file, call, line):
    assert explain(project, raised(file, call, line))["cause"] == cause


@pytest.mark.parametrize("label", ["3: ", " 3: ", " 3: [rank3]: "])
def test_a_ranks_label_changes_nothing(project, label):
    assert explain(project, labelled(label, OOM + STEPS * 99) + NCCL)["cause"] == "device_oom"
    text = raised("a.py", 'raise KeyError(name or "Segmentation fault")', "KeyError: 'x'")
    assert explain(project, labelled(label, text) + EXIT)["cause"] == "error"
