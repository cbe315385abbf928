"""What `torchrun` tells each process that it starts. Without it, there is one."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_processes() -> int:
    """Those on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
