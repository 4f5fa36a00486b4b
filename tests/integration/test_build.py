"""What the build asks for, on each version of Python."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests import support


@pytest.mark.parametrize(
    ("python", "jaxlib"), [("3.11", "0.10.2"), ("3.12", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1")]
)
def test_the_build_takes_the_oldest_jaxlib_that_has_a_wheel(python, jaxlib):
    """The handler works with its headers' release and later ones. jaxlib has wheels for Python 3.15 from 0.11.1 on."""
    requires = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    pins = [x for x in map(Requirement, requires) if x.name == "jaxlib"]
    (pin,) = (x for x in pins if x.marker is None or x.marker.evaluate({"python_version": python}))
    assert pin.specifier.contains(jaxlib)
