from xml.etree import ElementTree

import jax.numpy as jnp
import pytest

import jaxcache as jc
from jaxcache.memory.sizes import format_size
from tests.streaming import training


def test_the_times_follow_from_the_bytes_and_the_products():
    w, x = jnp.ones((2048, 2048)), jnp.ones((2048, 2048))
    run = jc.stream(jnp.matmul, "1GiB")
    from_host, from_disk = (run.plan(x, jc.offload(w, tier)) for tier in ("host", "disk"))
    assert from_host.transfer_seconds == pytest.approx(w.nbytes / 50e9)
    assert from_disk.transfer_seconds == pytest.approx(w.nbytes / 3e9)
    assert from_host.compute_seconds == pytest.approx(2 * 2048**3 / 250e12)


def test_the_table_names_the_peak_and_the_timeline_shows_it():
    step, state, x = training.problem()
    run = jc.stream(step, 16 * training.MATRIX_BYTES, "1GB", donate_argnums=0)
    plan = run.plan(*run.place(state, x))
    assert f"The peak is in stage {plan.peak_stage + 1}, which makes float32[" in str(plan)
    picture, table = ElementTree.fromstring(plan._repr_html_())
    assert table.text == str(plan)
    assert {format_size(plan.device_bytes), f"stage {len(plan.stages)}"} <= set(picture.itertext())
