"""Two `jax.distributed` processes on loopback. Each runs this file as a script."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import interop
import jaxcache as jc
from jaxcache.memory.files import File


def test_each_process_holds_only_its_own_shards(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    processes = [
        subprocess.Popen([sys.executable, __file__, address, str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def check_one_process():
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    whole = np.arange(64, dtype=np.float32).reshape(8, 8)
    specs = [jax.P("x", "y"), jax.P(None, "x"), jax.P(("y", "x")), jax.P("y"), jax.P()]
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    value = [jax.make_array_from_callback((8, 8), s, whole.__getitem__) for s in shardings]
    value.append(
        jax.jit(jax.random.split, static_argnums=1, out_shardings=shardings[2])(
            jax.random.key(0), 4
        )
    )
    own_bytes = 3 * 128 + 2 * 256 + 16

    def check(back):
        assert [x.sharding for x in back] == [x.sharding for x in value]
        for shard in (shard for x in back[:-1] for shard in x.addressable_shards):
            np.testing.assert_array_equal(shard.data, whole[shard.index])
        assert (back[-1] == value[-1]).all()

    for tier in "host", "disk":
        for parked in jc.offload(value, tier), jc.pack(value, tier):
            assert getattr(jc.report(parked), f"{tier}_bytes") == own_bytes
            check(jc.onload(parked))
            check(jc.onload(jc.offload(parked, "host")))
        check(jc.IntermediatesCache(to=tier).append(value).fetch(0))
        with jc.Stages({"all": value}, tier).use("all") as back:
            check(back)
        assert jc.stream(lambda x: x.sum())(jc.offload(value[0], tier)) == whole.sum()
    with pytest.raises(ValueError, match="only its own shards"):
        np.asarray(jc.offload(value[0], "disk"))


def check_loading(folder):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    whole = np.arange(2 << 22, dtype=np.float32).reshape(2, 2048, 2048)
    interop.write_checkpoint(folder, {f"{i}.weight": layer.T for i, layer in enumerate(whole)})
    read_into, counts = File.read_into, []
    File.read_into = lambda file, b, at: counts.append(len(b)) or read_into(file, b, at)
    for spec in jax.P("x"), jax.P(None, "x"), jax.P(None, "y", "x"):
        for tier in "device", "host", "disk":
            counts.clear()
            sharding = jax.NamedSharding(mesh, spec)
            empty = {"kernel": jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=sharding)}
            filled = interop.load_into(empty, folder, {r"(\d)\.": interop.Stack("")}, to=tier)
            assert sum(counts) - 1000 < getattr(jc.report(filled), f"{tier}_bytes") == 16 << 20
            for shard in jc.onload(filled)["kernel"].addressable_shards:
                np.testing.assert_array_equal(shard.data, whole[shard.index])
    back = interop.state_dict(jc.onload(filled), {r"^(\d)\.": interop.Stack("")}, like=folder)
    np.testing.assert_array_equal(back["1.weight"], whole[1].T)


def check_saving(folder):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    for whole in np.arange(8, dtype=np.float32).reshape(2, 4):
        array = jax.make_array_from_callback((4,), sharding, whole.__getitem__)
        jc.save(folder, state := jc.offload([array], "disk"), overwrite=True)
        for shard in jc.onload(jc.restore(folder, state))[0].addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])


if __name__ == "__main__":
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )
    check_one_process()
    check_loading(f"{sys.argv[3]}/{sys.argv[2]}")
    check_saving(f"{sys.argv[3]}/state")
