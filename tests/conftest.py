import os

import jax
import pytest
from jax._src import compiler

from jaxcache.streaming import executable


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("needs the hub")


@pytest.fixture
def small_budgets(monkeypatch):
    """On an accelerator, holds only the plan to a budget: any product takes megabytes there."""
    if jax.default_backend() != "cpu":
        monkeypatch.setattr(executable.Executable, "device_bytes", 0)


@pytest.fixture
def exact_products():
    """Accelerators round the operands of fp32 products unless told not to, in every thread."""
    jax.config.update("jax_default_matmul_precision", "highest")
    yield
    jax.config.update("jax_default_matmul_precision", None)


@pytest.fixture(autouse=True)
def quick_compiles(request, monkeypatch):
    """Making machine code takes most of a small test's time. Real models compile as usual."""
    if request.node.get_closest_marker("hub") or jax.default_backend() != "cpu":
        return
    usual = compiler.get_compile_options

    def quick(*args, **kwargs):
        options = usual(*args, **kwargs)
        debug = options.executable_build_options.debug_options
        debug.xla_backend_optimization_level, debug.xla_llvm_disable_expensive_passes = 0, True
        if jax.__version_info__ < (0, 11):  # Later releases have only the slower emitters.
            options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
        return options

    monkeypatch.setattr(compiler, "get_compile_options", quick)


@pytest.fixture
def compilations():
    """A list that gains an entry for each compilation."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder that holds a small random Llama, and that model in transformers."""
    from tests import llamas

    folder = tmp_path_factory.mktemp("tiny")
    return folder, llamas.save_tiny(folder)
