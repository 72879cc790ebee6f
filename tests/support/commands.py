"""Running the command line, in this process or in a new one."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from bertsmith.cli.main import run

COMMAND = [sys.executable, "-m", "bertsmith"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        (only,) = self.lines
        return only


def call(*arguments):
    """Notes go to pytest's `caplog`, not to `err`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        run(list(map(str, arguments)))
    return Outcome(ended.value.code or 0, out.getvalue(), err.getvalue())


def spawn(*arguments, program=COMMAND, cwd=None, **environment):
    done = subprocess.run(
        [*program, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=os.environ | environment,
        timeout=300,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def python(code, *arguments, **environment):
    return spawn(*arguments, program=[sys.executable, "-c", code], **environment)


def flags(options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]
