import pytest

from jaxcache.memory.capacity import free_host_bytes

CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
}
CGROUP_V1 = {
    "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1], ids=["v2", "v1"])
def test_a_container_limit_counts_less_its_page_cache(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_host_bytes(tmp_path) == 500
