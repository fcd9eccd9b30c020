"""Settings for the tests and the examples in docstrings. They must come before JAX starts."""

import gc
import importlib.util
import os
import shutil

import pytest

# Without a GPU, the CUDA plugin that gives the H100's memory plan must not be started.
if importlib.util.find_spec("jax_cuda13_plugin") and shutil.which("nvidia-smi") is None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("jaxcache")
        patch.setenv("JAXCACHE_DIR", str(folder))
        yield folder


@pytest.fixture(autouse=True, scope="module")
def old_objects_set_aside():
    """JAX's caches hold millions of objects, and searching them for garbage slows every test."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
