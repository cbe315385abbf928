"""Keeps float32 whole. By default torch convolves in TF32 on a GPU, which keeps 10 bits; callers may ask for less."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# An object of torch.backends, the name of its attribute, and a value.
Setting = tuple[Any, str, object]


@contextmanager
def full_float32(*more: Setting) -> Iterator[None]:
    """These settings belong to the whole process, and come back after the block."""
    with ExitStack() as stack:
        for owner, name, value in (*_precision_settings(), *more):
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                stack.callback(setattr, owner, name, before)
        yield


def _precision_settings() -> Sequence[Setting]:
    backends: Any = torch.backends
    cudnn, matmul, mkldnn = backends.cudnn, backends.cuda.matmul, backends.mkldnn
    if not hasattr(backends, "fp32_precision"):  # Before torch 2.9.
        return [(owner, "allow_tf32", False) for owner in (cudnn, matmul)]
    # Reading allow_tf32 raises once these have been used. The broadest come first: a narrower one that follows them is
    # then left alone, and goes on following them afterwards.
    owners = (backends, cudnn, cudnn.conv, matmul, mkldnn.conv, mkldnn.matmul)
    return [(owner, "fp32_precision", "ieee") for owner in owners]
