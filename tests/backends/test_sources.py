"""The digest that keeps JAX's persistent cache from serving a program that other kernels were compiled into."""

import shutil

import pytest

from jaxattn._backends.common import sources


@pytest.mark.parametrize(
    "pattern", ["kernels_cuda/**/*.cu", "kernels_cuda/**/*.cuh", "kernels_metal/**/*.metal", "kernels_metal/**/*.h"]
)
def test_the_digest_follows_every_kind_of_kernel_source(pattern, tmp_path, monkeypatch):
    for name in ("kernels_cuda", "kernels_metal"):
        shutil.copytree(sources.directory(name), tmp_path / name)
    before = sources.digest.__wrapped__()
    monkeypatch.setattr(sources, "directory", tmp_path.joinpath)
    assert sources.digest.__wrapped__() == before
    with next(tmp_path.glob(pattern)).open("a") as file:
        file.write("\n")
    assert sources.digest.__wrapped__() != before
