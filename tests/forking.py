"""Runs scripts in processes of their own, forked from one that has done the slow imports.

A script starts with no operator defined and no backend started, but with Numba loaded.
"""

import atexit
import dataclasses
import functools
import gc
import json
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile
import traceback


@dataclasses.dataclass
class Done:
    status: int
    stdout: str
    stderr: str


def run_script(path, *arguments, cwd=None, status=0, **environment):
    """As `python path *arguments`, which must exit with `status`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [pathlib.Path(folder, name) for name in ("out", "err")]
        argv, outs = [str(path), *map(str, arguments)], list(map(str, outputs))
        request = argv, str(cwd or os.getcwd()), os.environ | environment, outs
        print(json.dumps(request), file=_server().stdin, flush=True)
        done = Done(int(_server().stdout.readline()), *(file.read_text() for file in outputs))
    assert done.status == status, done.stderr
    return done


@functools.cache
def _server():
    # As in conftest.py. OpenBLAS would start threads, which no fork has.
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-P", __file__], env=os.environ | quick, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    gc.disable()
    import jdispatch as jd
    from jdispatch.foreign.numba import internals

    jd.parse_schema("f() -> ()")
    internals.load_symbols()
    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(_run(*json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _run(argv, cwd, environment, outputs):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.update(environment)
    sys.argv, sys.path[:0] = argv, [os.path.dirname(argv[0])]
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as exit:
        return exit.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    _serve()
