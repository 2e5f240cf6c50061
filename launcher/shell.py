"""Runs commands on the login node: directly, or through one shared OpenSSH connection."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import uniform
from typing import IO, TypeVar

from perfmatrix.cluster import Ssh
from perfmatrix.launcher.settings import is_secret, resolve

T = TypeVar("T")

# Whatever a login script prints comes before this.
_BEGIN = "perfmatrix-begin"
_MAX_SESSIONS = 6  # a default sshd allows 10 on one connection
_REFUSED = re.compile(
    r"Host key verification failed|Permission denied|Too many authentication failures"
    r"|Unable to negotiate|Bad (port|configuration option|owner)|invalid characters"
)


class ClusterError(Exception):
    """The cluster did not do as asked. If that is `passing`, asking again may work."""

    def __init__(self, cause: str, detail: str, *, passing: bool = True) -> None:
        super().__init__(detail)
        self.cause, self.detail, self.passing = cause, detail, passing


@dataclass(frozen=True, slots=True)
class Deadline:
    """When to stop waiting: at a time on the monotonic clock, or once the user cancels."""

    at: float
    stop: threading.Event

    @classmethod
    def after(cls, seconds: float, stop: threading.Event | None = None) -> "Deadline":
        return cls(time.monotonic() + seconds, stop or threading.Event())

    def within(self, seconds: float) -> "Deadline":
        return Deadline(min(self.at, time.monotonic() + seconds), self.stop)

    @property
    def passed(self) -> bool:
        return self.stop.is_set() or time.monotonic() >= self.at

    def sleep(self, seconds: float) -> None:
        self.stop.wait(min(seconds, self.at - time.monotonic()))

    @contextmanager
    def holding(self, lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
        while not lock.acquire(timeout=0.1):
            if self.passed:
                raise ClusterError("scheduler", "the login node is slow to answer")
        try:
            yield
        finally:
            lock.release()

    def retry(self, action: Callable[[], T], report: Callable[[str], None]) -> T:
        """Backs off at random, so that launchers that were dropped together come back apart."""
        pause_s = 0.5
        while True:
            try:
                return action()
            except ClusterError as error:
                if error.passing and not self.passed:
                    report(f"trying again: {error.detail}")
                    self.sleep(uniform(pause_s / 2, pause_s))
                if not error.passing or self.passed:
                    raise
                pause_s = min(2 * pause_s, 15)


@dataclass(frozen=True, slots=True)
class Answer:
    code: int
    data: bytes
    error: str

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Shell:
    """The login node is this machine."""

    cause = "scheduler"

    def run(
        self, command: str, deadline: Deadline, stdin: bytes = b"", into: IO[bytes] | None = None
    ) -> Answer:
        """Runs one line of bash. With `into`, its output goes there and not into memory."""
        with tempfile.TemporaryFile() as raw:
            script = f"echo {_BEGIN}; {command}"
            code, error = self._execute(["bash", "-c", script], deadline, stdin, raw)
            raw.seek(0)
            if not any(line.endswith(f"{_BEGIN}\n".encode()) for line in raw):
                raise ClusterError(self.cause, f"cannot run bash: {error}", passing=False)
            if into:
                shutil.copyfileobj(raw, into)
            return Answer(code, raw.read(), error)

    def close(self) -> None:
        pass

    def _execute(
        self, argv: list[str], deadline: Deadline, stdin: bytes, stdout: IO[bytes] | None
    ) -> tuple[int, str]:
        try:
            # A group of its own keeps Ctrl-C from it: there is still a job to cancel.
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=stdout or subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise ClusterError(self.cause, f"{argv[0]} is not installed", passing=False) from None
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(0.1):
                if deadline.passed and process.poll() is None:
                    os.killpg(process.pid, 9)

        threading.Thread(target=watch, daemon=True).start()
        try:
            _, error = process.communicate(stdin)
        finally:
            finished.set()
        if process.returncode < 0:
            raise ClusterError(self.cause, "the login node did not answer in time")
        return process.returncode, " ".join(error.decode(errors="replace").split())[-600:]


class SshShell(Shell):
    cause = "ssh"

    def __init__(self, ssh: Ssh) -> None:
        self._ssh = ssh
        # Not under TMPDIR, which can be too long for the path of a socket.
        self._folder = Path(tempfile.mkdtemp(prefix="perfmatrix-", dir="/tmp"))
        self._socket = self._folder / "socket"
        self._connecting = threading.Lock()
        self._sessions = threading.Semaphore(_MAX_SESSIONS)

    def close(self) -> None:
        if self._socket.exists():
            argv = ["ssh", "-F", "none", "-S", str(self._socket), "-O", "exit", "login"]
            subprocess.run(argv, capture_output=True, timeout=10, check=False)
        shutil.rmtree(self._folder)

    def _execute(
        self, argv: list[str], deadline: Deadline, stdin: bytes, stdout: IO[bytes] | None
    ) -> tuple[int, str]:
        with deadline.holding(self._connecting):
            if not self._socket.exists():
                self._connect(deadline)
            connection = self._socket.stat().st_ino if self._socket.exists() else None
        # ProxyCommand: without the shared connection, fail rather than log in afresh with no key.
        shared = ["-F", "none", "-S", str(self._socket), "-oProxyCommand=false", "-T"]
        with deadline.holding(self._sessions):
            ssh = ["ssh", *shared, "--", "login", shlex.join(argv)]
            code, error = super()._execute(ssh, deadline, stdin, stdout)
        if code != 255:
            return code, error
        with deadline.holding(self._connecting):
            if self._socket.exists() and self._socket.stat().st_ino == connection:
                self._socket.unlink(missing_ok=True)  # its master is gone, or ends when idle
        raise ClusterError("ssh", "the SSH connection was lost")

    def _connect(self, deadline: Deadline) -> None:
        """Leaves a master connection in the background. The key is on disk only meanwhile."""
        key = self._folder / "key"
        if self._ssh.key and "PRIVATE KEY" not in resolve(self._ssh.key):
            detail = "ssh.key must hold the text of a private key, not a path or a public key"
            raise ClusterError("ssh", detail, passing=False)
        options = {
            "BatchMode": "yes",
            "StrictHostKeyChecking": "yes",
            "ConnectTimeout": "15",
            "ServerAliveInterval": "5",
            "ServerAliveCountMax": "3",
            "ControlMaster": "yes",
            "ControlPath": self._socket,
            "ControlPersist": "45",  # so that it ends by itself if the launcher is killed
            "ForwardAgent": "no",
            "ClearAllForwardings": "yes",
        }
        if self._ssh.known_hosts:
            known = self._write("known_hosts", resolve(self._ssh.known_hosts))
            options |= {"UserKnownHostsFile": known, "GlobalKnownHostsFile": "none"}
        try:
            if self._ssh.key:
                self._write(key.name, resolve(self._ssh.key))
                options |= {"IdentityFile": key, "IdentitiesOnly": "yes", "IdentityAgent": "none"}
            flags = [f"-o{name}={value}" for name, value in options.items()]
            argv = ["ssh", *flags, "-T", *self._destination(), "true"]
            code, error = super()._execute(argv, deadline, b"", None)
        finally:
            key.unlink(missing_ok=True)
        if code:
            refused = _REFUSED.search(error)
            raise ClusterError("ssh", error.replace("@@", "").strip("@ "), passing=not refused)

    def _destination(self) -> list[str]:
        ssh = self._ssh
        given = {"HostName": ssh.host, "User": ssh.user, "Port": ssh.port}
        values = {name: resolve(value).strip() for name, value in given.items() if value}
        if not all(re.fullmatch(r"[\w.@:%+\\-]+", value) for value in values.values()):
            detail = (
                "the host, user or port holds a space or another character that cannot be in it"
            )
            raise ClusterError("ssh", detail, passing=False)
        if any(map(is_secret, given.values())):
            # Arguments can be read by every user of this machine.
            config = "\n".join(f"{name} {value}" for name, value in values.items())
            return ["-F", str(self._write("config", config)), "login"]
        host = values.pop("HostName")
        return [*(f"-o{name}={value}" for name, value in values.items()), "--", host]

    def _write(self, name: str, text: str) -> Path:
        """OpenSSH rejects a key with CRLF line ends, or without the last one."""
        path = self._folder / name
        path.touch(mode=0o600)
        path.write_text("".join(f"{line.strip()}\n" for line in text.strip().splitlines()))
        return path
