"""The names of the files that roles exchange."""

LATE_FILE_SECONDS = 70.0  # NFS may remember "no such file" for a minute


def file_name(folder: str, task: str, label: object) -> str:
    """A name that is used once. While the task's lease lasts, the coordinator leaves such files alone."""
    return f"{folder}/{task}-{label}.safetensors"


def task_of(name: str) -> str:
    return name.partition("/")[2].partition("-")[0]


def is_durable(name: str) -> bool:
    """Whether the file has to be on disk before it is announced. Most others are soon replaced, and never need be."""
    return name.startswith("checkpoints/")
