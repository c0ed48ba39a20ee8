import os
import signal
import subprocess
import sys
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenure
from servers import Cluster, Fleet


@pytest.fixture(scope="session")
def cluster():
    """Three nodes that all tests share, and none harms."""
    with Fleet() as fleet:
        yield Cluster(fleet, 3)


@pytest.fixture
def fleet():
    with Fleet() as fleet:
        yield fleet


@pytest.fixture
def prefix():
    return f"{uuid.uuid4().hex}/"


@pytest.fixture
def client(cluster, prefix):
    with tenure.connect(cluster.url, prefix=prefix) as client:
        yield client


@pytest.fixture
def other(cluster, prefix):
    """A second session, which stands for another process."""
    with tenure.connect(cluster.url, prefix=prefix) as client:
        yield client


@pytest.fixture
def aio(client):
    return client.as_async()


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(16)
    yield pool
    # Not waited for: after a failure its threads end only when their client closes.
    pool.shutdown(wait=False)


@pytest.fixture
def spawn(cluster, prefix):
    """Starts a program in which `connect(**options)` gives a client with the test's keys."""
    children = []
    prelude = f"""
import asyncio, os, sys, threading, time, tenure
def connect(**options):
    return tenure.connect({cluster.url!r}, prefix={prefix!r}, **options)
"""

    def start(program):
        # Python 3.12 warns of any fork beside a thread.
        python = [sys.executable, "-u", "-W", "ignore:This process:DeprecationWarning"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*python, "-c", prelude + textwrap.dedent(program)]
        children.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            # The whole group, since a failure may have left its forks.
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
