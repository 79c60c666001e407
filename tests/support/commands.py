import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "tokenmill"]


def tokenmill(*arguments, env=None, stdin=""):
    command, environment = [*COMMAND, *map(str, arguments)], os.environ | (env or {})
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done
