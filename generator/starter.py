"""The first manifest, written by `init`."""

import json
import subprocess
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from perfmatrix.generator.workflow import templates
from perfmatrix.plan import Install

# Suggested where perfmatrix cannot tell where its own source is, as after installing a wheel.
VENDORED = Install(path="third_party/perfmatrix")


def starter(name: str, framework: str, backend: str, install: Install) -> str:
    layout = files("perfmatrix.manifests").joinpath("starters/starter.yaml.j2").read_text("utf-8")
    return (
        templates()
        .from_string(layout)
        .render(name=name, framework=framework, backend=backend, install=install)
    )


def own_source(root: Path) -> Install | None:
    """Where this perfmatrix was installed from (PEP 610), if a workflow could do the same."""
    origin = json.loads(distribution("perfmatrix").read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return Install(git=origin["url"], commit=origin["vcs_info"]["commit_id"])
    if "dir_info" not in origin:
        return None
    folder = Path(url2pathname(urlsplit(origin["url"]).path))
    if folder.is_relative_to(root):
        return Install(path=folder.relative_to(root).as_posix())
    if not (folder / ".git").exists() or not (commit := _git(folder, "rev-parse", "HEAD")):
        return None
    url = _git(folder, "remote", "get-url", "origin") or folder.as_uri()
    if url.startswith("/"):
        url = Path(url).as_uri()
    elif url.startswith("http"):  # without any token
        parts = urlsplit(url)
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return Install(git=url, commit=commit)


def _git(folder: Path, *args: str) -> str:
    done = subprocess.run(["git", *args], cwd=folder, capture_output=True, text=True, timeout=30)
    return done.stdout.strip() if done.returncode == 0 else ""
