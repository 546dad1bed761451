"""A real IPython kernel, shared by the tests of this folder."""

import dataclasses
import re
import textwrap

import pytest

PRELUDE = """
import inspect, sys
import jax, jax.numpy as jnp, numpy as np
import jdispatch as jd
"""


@dataclasses.dataclass
class Outputs:
    stdout: str = ""
    stderr: str = ""
    shown: dict = dataclasses.field(default_factory=dict)
    """The cell's value, by MIME type."""
    traceback: str = ""


class Notebook:
    """Runs cells as a front end does. `NS` in their source stands for the test's namespace."""

    def __init__(self, client, ns):
        self.client, self.ns = client, ns

    def source(self, text):
        return textwrap.dedent(text).strip().replace("NS", self.ns) + "\n"

    def attempt(self, cell):
        outputs = Outputs()

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                vars(outputs)[content["name"]] += content["text"]
            elif kind == "execute_result":
                outputs.shown = content["data"]
            elif kind == "error":
                outputs.traceback = without_colour("\n".join(content["traceback"]))

        reply = self.client.execute_interactive(self.source(cell), output_hook=collect, timeout=900)
        for page in reply["content"].get("payload", ()):
            outputs.stdout += without_colour(page["data"]["text/plain"])
        outputs.stderr = re.sub(r"jdispatch: compiling .*\n", "", outputs.stderr)
        self.count = reply["content"]["execution_count"]
        return outputs

    def run(self, *cells):
        """The last cell's outputs. No cell may fail or warn."""
        for cell in cells:
            outputs = self.attempt(cell)
            assert not outputs.traceback, outputs.traceback
            assert not outputs.stderr, outputs.stderr
        return outputs

    def numbers(self, expressions):
        printed = self.run(f"print(*map(float, [{expressions}]))").stdout
        return [float(word) for word in printed.split()]

    def complete(self, text):
        reply = self.client.complete(self.source(text).rstrip(), reply=True, timeout=900)
        return [match.rpartition(".")[2] for match in reply["content"]["matches"]]


def without_colour(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@pytest.fixture(scope="session")
def jupyter_home(tmp_path_factory):
    """Keeps the user's own kernels, profiles and history out of it."""
    pytest.importorskip("ipykernel")
    home = tmp_path_factory.mktemp("jupyter")
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(variable, str(home))
        patch.setenv("JUPYTER_PLATFORM_DIRS", "1")
        yield home


@pytest.fixture(scope="session")
def client(jupyter_home):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=900, cwd=jupyter_home)
    Notebook(client, "").attempt(PRELUDE)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(client, ns):
    return Notebook(client, ns)
