"""A real Slurm cluster behind a real sshd, in namespaces that hold only loopback."""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.project import PATH, tool, unavailable

HERE = Path(__file__).parent


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.05)
    return value


@contextmanager
def running_cluster(accounting=True, min_job_age=600):
    for name in ("slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd", "sshd", "unshare", "ip"):
        tool(name)
    if os.geteuid():
        unavailable("the test cluster needs root")
    folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))  # sockets need a short path
    env = {
        "PATH": f"{HERE / 'bin'}:{PATH}",
        "RIG": str(folder),
        "SLURM_CONF": f"{folder}/slurm.conf",
    }
    namespaces = ["--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "--kill-child"]
    machine = subprocess.Popen(
        ["unshare", *namespaces, HERE / "cluster.sh"],
        cwd=folder,
        env=env | {"ACCOUNTING": str(accounting), "MIN_JOB_AGE": str(min_job_age)},
        stdin=subprocess.DEVNULL,
    )
    try:
        eventually(lambda: (folder / "ready").exists() or machine.poll() is not None, 120)
        assert machine.poll() is None, "the cluster did not start"
        yield Cluster(folder, env, _child(machine.pid))
    finally:
        if machine.poll() is None:
            os.kill(_child(machine.pid), signal.SIGKILL)  # and with it, all that is inside
        machine.wait()
        shutil.rmtree(folder)


def _child(pid):
    return int(subprocess.check_output(["pgrep", "-P", str(pid)]))


class Cluster:
    def __init__(self, folder, env, pid):
        self.folder, self.env, self.pid = folder, env, pid
        self.workdir = folder / "work 100%j"

    @property
    def network(self):
        """A prefix that runs a command on the cluster's network, and nowhere else."""
        return ["nsenter", "--target", str(self.pid), "--net"]

    def shell(self, command):
        inside = [*self.network, "--pid", "--mount", "--uts", "bash", "-ec", command]
        return subprocess.check_output(
            inside, env=self.env, text=True, stdin=subprocess.DEVNULL
        ).strip()

    def on_network(self, function):
        """Calls it in a thread that has joined the cluster's network. A socket it opens stays there."""

        def call():
            with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def credentials(self, key="id", host_key="host"):
        known = (self.folder / f"ssh/{host_key}.pub").read_text()
        return {
            "SLURM_LOGIN_HOST": "127.0.0.1",
            "SLURM_LOGIN_USER": "root",
            "SSH_PRIVATE_KEY": (self.folder / f"ssh/{key}").read_text().strip(),
            "SSH_KNOWN_HOSTS": f"[127.0.0.1]:2222,127.0.0.1 {known}".strip(),
        }

    def manifest_entry(self, **more):
        ssh = {
            "host": {"var": "SLURM_LOGIN_HOST"},
            "port": 2222,
            "user": {"var": "SLURM_LOGIN_USER"},
            "key": {"secret": "SSH_PRIVATE_KEY"},
            "known_hosts": {"var": "SSH_KNOWN_HOSTS"},
        }
        entry = {"backend": "slurm", "gpus_per_node": 8, "workdir": str(self.workdir), "ssh": ssh}
        return {key: value for key, value in (entry | more).items() if value is not None}

    def jobs(self, states="all"):
        return self.shell(f"/usr/bin/squeue -h -t {states} -o %i").split()

    def active_jobs(self):
        return self.jobs("PD,R,CG,CF,S")

    def signal(self, daemon, name):
        self.shell(f'kill -{name} "$(cat {self.folder}/{daemon}.pid)"')

    def drop_ssh_sessions(self):
        """Kills the sessions of this cluster's own sshd, and leaves it listening."""
        self.shell(f'kill -KILL $(pgrep -P "$(cat {self.folder}/sshd.pid)")')
