import jax
import pytest

from jaxcache.streaming import executable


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


@pytest.fixture
def quick_compiles():
    """For tests that compile many small programs: LLVM's optimisation takes most of their time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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
