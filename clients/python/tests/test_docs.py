"""The manuals' examples, run as they are printed but for the address."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from servers import Cluster, secured

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE.parents[1] / "docs"


def blocks(page, language, fleet):
    text = page.read_text().replace("127.0.0.1:7420", Cluster(fleet, 1).nodes[0].address)
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page", [DOCS / "python.md", PACKAGE / "README.md"], ids=["manual", "readme"]
)
def test_the_python_examples_run(page, fleet):
    own_code = "def save(*arguments): pass\ndef export(): pass\n"
    program = own_code + "\n".join(blocks(page, "python", fleet))
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_the_example_program_sells_every_ticket(cluster):
    command = [sys.executable, PACKAGE / "examples/buyers.py"]
    printed = subprocess.check_output(command, env={**os.environ, "TENURE_URL": cluster.url})
    assert printed.startswith(b"40 buyers left 0 of 40 tickets.")


def test_the_grpcurl_commands_print_what_is_shown(fleet):
    transcript = "".join(blocks(DOCS / "grpc.md", "console", fleet))
    # A command starts with "$ ", and goes on in lines that start with "> ".
    steps = re.findall(r"^\$ (.*\n(?:> .*\n)*)((?:[^$].*\n)*)", transcript, re.MULTILINE)
    script = "".join(command.replace("\n> ", "\n") + "printf '\\0'\n" for command, _ in steps)
    printed = subprocess.run(
        ["bash", "-c", f"secured={secured(fleet).address}\n{script}"],
        cwd=fleet.dir,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout.split("\0")
    assert printed.pop() == ""
    for (command, shown), actual in zip(steps, printed, strict=True):
        same = doctest.OutputChecker().check_output(shown, actual, doctest.ELLIPSIS)
        assert same, f"$ {command}{actual}"
