"""What a checkpoint may ask of its reader. Each limit is well above any real model's needs."""

MAX_HEADER_BYTES = 100_000_000  # safetensors' own
MAX_TENSORS = 500_000


def check_header(nbytes: int, file: object) -> None:
    if nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"{file} has a header of over {MAX_HEADER_BYTES:,} bytes, the limit")


def check_count(count: int, file: object) -> None:
    if count > MAX_TENSORS:
        raise ValueError(f"{file} has over {MAX_TENSORS:,} tensors, the limit")
