"""Finds or fetches Apple's metal-cpp headers (Apache-2.0), and prints their folder. CMake and the tests run it.

JAXATTN_METAL_CPP may name a copy. Otherwise they are unpacked, into the folder given, from Apple's `mlx-metal` wheel,
which pip downloads and nothing installs.
"""

import hashlib
import os
import pathlib
import subprocess
import sys
import tempfile
import zipfile

_VERSION = "0.32.5"
_SHA256 = "c662c3543b9c5da2cbe121269cdf099d14447a48dac2d4d3e96965df3629c787"
_WITHIN_WHEEL = "mlx/include/metal_cpp"
_VARIABLE = "JAXATTN_METAL_CPP"


def headers(cache: pathlib.Path) -> pathlib.Path:
    """Returns the folder of the headers, and downloads them into `cache` if needed. Raises OSError on failure."""
    if given := os.environ.get(_VARIABLE):
        if not (pathlib.Path(given) / "Metal" / "Metal.hpp").is_file():
            raise OSError(f"{_VARIABLE} is {given}, which holds no Metal/Metal.hpp")
        return pathlib.Path(given).resolve()
    folder = cache / f"metal-cpp-{_VERSION}"
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            unpacked = _unpack(_download(pathlib.Path(scratch)))
            try:
                unpacked.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process was faster.
                    raise
    return folder


def _download(folder: pathlib.Path) -> pathlib.Path:
    wheel = ["--no-deps", "--only-binary=:all:", "--platform=macosx_14_0_arm64", f"mlx-metal=={_VERSION}"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--retries=2"]
    done = subprocess.run([*command, "--dest", str(folder), *wheel], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise OSError(f"pip cannot download mlx-metal {_VERSION}: {cause}. Set {_VARIABLE} to a copy and reinstall")
    return next(folder.glob("*.whl"))


def _unpack(wheel: pathlib.Path) -> pathlib.Path:
    if (found := hashlib.sha256(wheel.read_bytes()).hexdigest()) != _SHA256:
        raise OSError(f"{wheel.name} has SHA-256 {found}, not {_SHA256}. Set {_VARIABLE} to a copy and reinstall")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(wheel.parent, [name for name in archive.namelist() if name.startswith(_WITHIN_WHEEL)])
    return wheel.parent / _WITHIN_WHEEL


if __name__ == "__main__":
    try:
        print(headers(pathlib.Path(sys.argv[1])))
    except OSError as error:
        sys.exit(str(error))
