"""The names of the files that roles exchange."""

LATE_FILE_SECONDS = 70.0  # NFS may remember "no such file" for a minute


def file_name(folder: str, task: str, label: object) -> str:
    """Return a unique file name. While the task's lease lasts, the coordinator does not remove its files."""
    return f"{folder}/{task}-{label}.safetensors"


def task_of(name: str) -> str:
    return name.partition("/")[2].partition("-")[0]


def is_durable(name: str) -> bool:
    """Return whether the file must be on disk before it is announced, as only checkpoints must."""
    return name.startswith("checkpoints/")
