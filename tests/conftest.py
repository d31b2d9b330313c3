"""Fixtures for the things outside the repository: sample files and Kaldi's programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mmfeat.storage import local, timing

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "quick",
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in a folder of its own, and leaves nothing in the user's cache."""
    for name in ("MMFEAT_INDEX_DIR", "MMFEAT_ALLOW_PIPES", "MMFEAT_ALLOW_REMOTE", "MMFEAT_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def samples(isolated, monkeypatch, tmp_path_factory):
    folder = Path(os.environ.get("MMFEAT_SAMPLES", ROOT.parent / "shared" / "samples"))
    if not folder.is_dir():
        pytest.skip("the sample files are not here; set MMFEAT_SAMPLES")
    monkeypatch.setenv("MMFEAT_INDEX_DIR", str(tmp_path_factory.mktemp("sidecars")))
    return folder


@pytest.fixture(params=[False, True], ids=["cached", "slow"])
def is_slow(request, monkeypatch):
    """Makes every piece of work seem to have waited and every file seem cold, or none."""
    monkeypatch.setattr(local.FileSource, "is_worth_prefetching", lambda self, offset: request.param)
    monkeypatch.setattr(timing.WaitTimer, "is_late", lambda self: request.param)
    monkeypatch.setattr(timing.WaitTimer, "waited", lambda self, nbytes: 0.002 * request.param)
    monkeypatch.setattr(local, "PATIENCE", -1.0 if request.param else 1e9)
    return request.param


@pytest.fixture(scope="session")
def kaldi():
    """Runs one of Kaldi's programs, and gives its output."""
    if not shutil.which("copy-feats"):
        pytest.skip("Kaldi's programs are not on the PATH")

    def run(*command, stdin=None):
        done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return done.stdout

    return run


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter and reporter.stats.get("skipped")
    if skipped and os.environ.get("MMFEAT_NO_SKIPS"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
