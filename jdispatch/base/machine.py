"""What tells this computer's processor from others."""

import functools
import platform
import re
import subprocess
import sys
from pathlib import Path


@functools.cache
def processor() -> str:
    """The model's name, and its numbers, such as `"AMD EPYC 7B13 (25/1)"`."""
    try:
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return platform.processor()
    # Some clouds give several generations one name.
    fields = "model name|cpu family|model|CPU implementer|CPU part"
    found = dict(re.findall(rf"^({fields})\s*: (.*)", first, re.MULTILINE))
    name = " ".join(found.pop("model name", "").split())
    return f"{name} ({'/'.join(found.values())})".strip()
