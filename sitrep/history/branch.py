"""Keeps the history on an orphan git branch. It only ever adds commits, and never forces a push."""

import base64
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from random import uniform
from tempfile import TemporaryDirectory

from perfmatrix.errors import InputError, Problem
from perfmatrix.git import GitError, git, git_text
from perfmatrix.sitrep.history.records import FILE_NAME, Record

ATTEMPTS = 20
_TIME_STAMPS = 10**13  # a run id above this is a time stamp, and one below is GitHub's
# Marks the branch as ours, so that a mistaken name cannot put records among someone's code.
MARKER = ".perfmatrix-history"


class Branch:
    """Works in a scratch repository, so the user's own is never touched, or left locked."""

    def __init__(self, scratch: Path, remote: str, name: str) -> None:
        self._remote, self._name, self._ref = remote, name, f"refs/heads/{name}"
        self._env = {"GIT_DIR": str(scratch), **_authorisation(remote)}
        for role in ("AUTHOR", "COMMITTER"):
            self._env |= {
                f"GIT_{role}_NAME": "perfmatrix",
                f"GIT_{role}_EMAIL": "perfmatrix@invalid",
            }
        self._git("init", "--quiet", "--bare")

    def fetch_into(self, folder: Path, manifest_name: str) -> int:
        """Copies the records that the folder lacks, and returns how many the branch has."""
        _, paths = self._tip()
        runs = [one for one in paths if one.parent == PurePosixPath(manifest_name, "runs")]
        if wanted := [
            str(one)
            for one in runs
            if FILE_NAME.fullmatch(one.name) and not (folder / one).exists()
        ]:
            folder.mkdir(parents=True, exist_ok=True)
            env = self._env | {"GIT_WORK_TREE": str(folder.absolute())}
            checkout = ("-c", "core.symlinks=false", "checkout-index", "--stdin")
            git(*checkout, cwd=folder, env=env, stdin="\n".join(wanted).encode())
        return len(runs)

    def publish(self, manifest_name: str, record: Record, showcase: Mapping[str, bytes]) -> str:
        """Says what it did. `showcase` is the badges and page; only the latest run's are kept."""
        failures = 0
        for attempt in range(ATTEMPTS):
            try:
                return self._try_publish(PurePosixPath(manifest_name), record, showcase)
            except GitError as error:
                # Losing a race is worth many tries, since it means that someone else got through.
                lost_race = any(
                    one in error.reason for one in ("fetch first", "fast-forward", "lock")
                )
                if (failures := failures + (not lost_race)) == 3 or attempt == ATTEMPTS - 1:
                    raise
                time.sleep(uniform(0, min(0.2 * 2**attempt, 5)))
        raise AssertionError("the last attempt returns or raises")

    def _try_publish(
        self, top: PurePosixPath, record: Record, showcase: Mapping[str, bytes]
    ) -> str:
        tip, paths = self._tip()
        if (path := top / "runs" / record.file_name) in paths:
            return f"{self._name} already has run {record.run.id}, attempt {record.run.attempt}"
        names = (FILE_NAME.fullmatch(one.name) for one in paths if one.parent == path.parent)
        orders = [(int(one[1]), int(one[2])) for one in names if one]
        if any((run > _TIME_STAMPS) != (record.run.order[0] > _TIME_STAMPS) for run, _ in orders):
            message = "runs made by Actions and runs made elsewhere cannot be put in one order"
            raise InputError(
                Problem(message, "mixed-history", help="give each a branch of its own")
            )
        latest = all(one < record.run.order for one in orders)
        files = {PurePosixPath(MARKER): b"", path: record.to_json().encode()}
        entries = []
        if latest:
            files |= {top / name: data for name, data in showcase.items()}
            # The badge of a suite that is gone must not stay green.
            entries += [
                f"0 {'0' * 40}\t{one}"
                for one in paths
                if one.parent == top and one.name.startswith("badge-")
            ]
        for name, data in files.items():
            entries.append(
                f"100644 {self._git('hash-object', '-w', '--stdin', stdin=data)}\t{name}"
            )
        self._git("update-index", "--index-info", stdin="\n".join([*entries, ""]).encode())
        message = f"Add run {record.run.id} of {top}, attempt {record.run.attempt}"
        parents = ["-p", tip] if tip else []
        commit = self._git(
            "commit-tree", "--no-gpg-sign", *parents, "-m", message, self._git("write-tree")
        )
        self._git("push", "--no-verify", "--", self._remote, f"{commit}:{self._ref}")
        kept = "" if latest else "; the badges and the page stay those of a later run"
        return f"added run {record.run.id} to {self._name}{kept}"

    def _tip(self) -> tuple[str | None, list[PurePosixPath]]:
        """The branch's commit and files, which are also read into the index."""
        if self._ref not in self._git("ls-remote", "--", self._remote, self._ref).split():
            self._git("read-tree", "--empty")
            return None, []
        self._git("fetch", "--quiet", "--no-tags", "--depth=1", "--", self._remote, self._ref)
        tip = self._git("rev-parse", "FETCH_HEAD")
        self._git("read-tree", tip)
        paths = [PurePosixPath(one) for one in self._git("ls-files", "-z").split("\0") if one]
        if PurePosixPath(MARKER) not in paths:
            message = f"the branch {self._name} exists, and does not hold a perfmatrix history"
            raise InputError(
                Problem(message, "not-history", help="set report.history to a new branch")
            )
        return tip, paths

    def _git(self, *args: str, stdin: bytes = b"") -> str:
        return git(*args, env=self._env, stdin=stdin).decode(errors="replace").strip()


@contextmanager
def open_branch(remote: str, name: str, repository: Path) -> Iterator[Branch]:
    """`remote` is a URL, a path, or the name of one of the repository's remotes."""
    url = git_text("ls-remote", "--get-url", "--", remote, cwd=repository)
    if url != remote and (repository / url).exists():
        url = str((repository / url).absolute())
    with TemporaryDirectory(prefix="perfmatrix-") as scratch:
        yield Branch(Path(scratch), url, name)


def _authorisation(remote: str) -> dict[str, str]:
    """The job's token, for its own server only, and through no argument or file."""
    server = os.environ.get("GITHUB_SERVER_URL", "https://github.com")
    if not ((token := os.environ.get("GITHUB_TOKEN")) and remote.startswith(f"{server}/")):
        return {}
    basic = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    return {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"http.{server}/.extraheader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {basic}",
    }
