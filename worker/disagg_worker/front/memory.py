"""The cgroup counts the processes of this container that the kernel has killed for lack of memory."""

import re
from pathlib import Path

# The first path is cgroup v2's, and the second is v1's.
_COUNTERS = (Path("/sys/fs/cgroup/memory.events"), Path("/sys/fs/cgroup/memory/memory.oom_control"))


def oom_kills() -> int:
    text = "".join(path.read_text() for path in _COUNTERS if path.exists())
    return sum(map(int, re.findall(r"^oom_kill (\d+)", text, re.MULTILINE)))
