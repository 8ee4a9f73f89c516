"""What profile concludes from given rates. Real timings are checked in benchmarks/."""

import pytest

from shardline.base import machine
from shardline.steps import profiling
from shardline.training import streams
from tests import helpers


def test_the_input_share_follows_the_rates_and_cannot_come_from_noise_alone():
    assert profiling.input_share(feed=1000, step=9000, together=990) == pytest.approx(0.89)
    assert profiling.input_share(feed=9000, step=50, together=30) < 0.01
    assert profiling.input_share(feed=9000, step=50, together=55) == 0


@pytest.mark.parametrize(
    ("rates", "cache", "stage"),
    [
        ((210, 200, 200, 200), "none", "read"),
        ((90_000, 1000, 950, 950), "none", "decode"),
        ((90_000, 9000, 2000, 2000), "none", "augment"),
        ((210, 200, 1000, 200), "bytes", "decode"),
        ((210, 200, 9000, 200), "pixels", "augment"),
    ],
)
def test_the_stage_to_blame(rates, cache, stage):
    shares = profiling.stage_shares(*rates, cache)
    assert max(shares, key=shares.get) == stage
    assert sum(shares.values()) == pytest.approx(1)


def test_only_what_wins_twice_is_recommended():
    rates = {"now": [100, 100], "slower": [80], "lucky": [150, 101], "faster": [140, 130]}
    found = profiling.pick_fastest(
        "now", 100, ["slower", "lucky", "faster"], lambda name: rates[name].pop(0)
    )
    assert found == ("faster", 130)


def test_a_feed_that_seems_to_beat_the_step_alone_is_not_recommended():
    assert (
        profiling.pick_fastest("now", 100, ["lucky"], {"now": 100, "lucky": 130}.get, 102)[0]
        == "now"
    )


@pytest.mark.parametrize(
    ("memory", "disk", "remote", "mode"),
    [
        (900, 0, False, "pixels"),
        (899, 0, False, "bytes"),
        (99, 999, True, "disk"),
        (99, 999, False, "none"),
        (99, 100, True, "none"),
    ],
)
def test_the_cache_follows_the_size_of_the_data(memory, disk, remote, mode):
    assert streams.cache_choices(streams.CacheSizes(900, 100, remote), memory, disk)[0] == mode


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/pod/step", "pod/memory.max"),
        ("4:memory:/outside/view", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_container_s_memory_limit_counts(tmp_path, membership, file):
    helpers.put(tmp_path / "proc/self/cgroup", membership.encode())
    helpers.put(tmp_path / "sys/fs/cgroup/pod/step/memory.max", b"max\n")
    helpers.put(tmp_path / "sys/fs/cgroup" / file, b"1000000\n")
    assert machine.memory_bytes(tmp_path) == 1_000_000


@pytest.mark.slow
def test_the_command_measures_tries_each_setting_and_writes_a_trace(source, root):
    helpers.shard(source, root)
    options = [
        "--root",
        root,
        "--seconds",
        0.05,
        *helpers.flags({**helpers.SMALL, **helpers.LINEAR}),
    ]
    result = helpers.cli_json("profile", *options, "--trace", root / "trace")
    assert min(result["images_per_second"].values()) > 0
    assert {trial["cache"] for trial in result["trials"]} == {"pixels", "bytes", "none"}
    for key in ("parallelism", "steps_per_execution"):
        assert len({trial[key] for trial in result["trials"]}) > 1
    assert list(root.glob("trace/plugins/profile/*/*.xplane.pb"))
    assert not (root / "models").exists()
    assert 0 <= helpers.train(root, helpers.LINEAR)["input_bound"] < 1


@pytest.mark.parametrize(
    ("files", "in_a_pod", "is_one"),
    [
        ({"cpu.max": "50000 100000"}, False, True),
        ({"cpu.cfs_quota_us": "100000", "cpu.cfs_period_us": "100000"}, False, True),
        ({"cpu.max": "max 100000", "cpu.weight": "39"}, True, True),
        (
            {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000", "cpu.shares": "1024"},
            True,
            True,
        ),
        ({"cpu.max": "max 100000", "cpu.weight": "39"}, False, False),
        ({"cpu.max": "max 100000", "cpu.weight": "1"}, True, False),
        ({"cpu.max": "99900000 100000", "cpu.weight": "39"}, True, False),
    ],
)
def test_a_container_s_cores_are_its_limit_or_else_a_pod_s_request(
    tmp_path, monkeypatch, files, in_a_pod, is_one
):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    all_of_them = machine.cores(tmp_path / "no limits")
    if in_a_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    for name, text in files.items():
        helpers.put(tmp_path / "sys/fs/cgroup" / name, text.encode())
    assert machine.cores(tmp_path) == (1 if is_one else all_of_them)
