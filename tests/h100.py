"""XLA's memory plan and schedule for an H100, from its GPU compiler, on a machine with no GPU.

The CPU backend counts host arrays as device bytes, so it cannot show that an offload saves
anything. Nothing runs here: this gives bytes and an order, never a time or a value.
"""

import dataclasses
import importlib.util
import os

import jax
import jax.extend
import numpy as np
import pytest
from jax.experimental import topologies
from jaxlib import xla_client

# In CI a missing compiler is a failure, not a reason to skip.
needs_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None and not os.environ.get("CI"),
    reason="needs XLA's GPU compiler: install the h100 extra",
)

_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
  cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@dataclasses.dataclass(frozen=True)
class Compiled:
    device_bytes: int  # arguments, outputs and temporaries, with donated buffers once
    host_bytes: int
    hlo: str  # scheduled: instructions stand in running order


def spec(shape, dtype, memory_kind="device"):
    """An abstract argument. It names a CPU device: compile-only devices drop memory kinds."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("x",))
    sharding = jax.sharding.NamedSharding(mesh, jax.P(), memory_kind=memory_kind)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def specs(tree, memory_kind="device"):
    return jax.tree.map(lambda x: spec(x.shape, x.dtype, memory_kind), tree)


def compile(run, *args):
    """`run(*args)` as it would be compiled for one H100. `run` is jitted or streamed."""
    jax.devices()  # loads the plugins
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology="1x1x1"
    )
    lowered = run.trace(*args).lower(lowering_platforms=("cuda",))
    options = jax.extend.backend.get_compile_options(1, 1, device_assignment=np.zeros((1, 1), int))
    options.executable_build_options.use_shardy_partitioner = True
    options.executable_build_options.use_spmd_partitioning = True
    if hasattr(run, "compiler_options"):
        options.env_option_overrides = list(run.compiler_options("cuda").items())
    # lowered.compile(device_assignment=...) crashes the process in jax 0.10.2.
    devices = xla_client.DeviceList(tuple(topology.devices))
    compiled = topology.devices[0].client.compile(lowered.compiler_ir(), devices, options)
    stats = compiled.get_compiled_memory_stats()

    def total(prefix):
        parts = ("argument", "output", "temp", "alias")
        argument, output, temp, alias = (
            getattr(stats, f"{prefix}{p}_size_in_bytes") for p in parts
        )
        return argument + output + temp - alias

    return Compiled(total(""), total("host_"), compiled.hlo_modules()[0].to_string())
