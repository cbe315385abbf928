"""NumPy's own files, read without pickle."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from netkiln import limits
from netkiln.errors import DataError
from netkiln.files import read_bytes
from netkiln.model.graph import Array

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz by name, or the one of an .npy, which is mapped and not loaded."""
    if not read_bytes(path, DataError, 6).startswith((b"\x93NUMPY", b"PK")):
        raise DataError(f"{path} is not a NumPy file", "Write it with numpy.save or numpy.savez.")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            limits.WEIGHT_FILE.check(sum(item.file_size for item in loaded.zip.infolist()), path, error=DataError)
            return {name: np.asarray(array) for name, array in loaded.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as cause:
        if "object" in str(cause).lower():
            raise DataError(f"{path} holds pickled Python objects", "Save plain arrays of numbers.") from cause
        raise DataError(f"{path} is damaged or truncated: {cause}") from cause
