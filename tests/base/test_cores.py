import pytest

from wholestep._base import cores, settings


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def version_1(folder, quota):
    return {f"cpu/{folder}cpu.cfs_quota_us": quota, f"cpu/{folder}cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/job/step", {"cpu.max": "max 100000", "job/cpu.max": "250000 100000", "job/step/cpu.max": "8 1"}, [3, 8]),
        ("4:cpu,cpuacct:/docker/absent", version_1("", 50_000), [1]),
        (
            "5:cpuset:/other\n4:cpu:/a b/step",
            version_1("", -1) | version_1("a b/", 400_000) | version_1("other/", 1),
            [4],
        ),
        ("4:cpu,cpuacct:/", version_1("", -1), []),
    ],
)
def test_the_quotas_of_both_cgroup_versions_are_read_at_every_level(tmp_path, membership, files, expected):
    write(tmp_path, {**files, "membership": membership})
    assert sorted(cores.cgroup_quotas(tmp_path, tmp_path / "membership")) == expected


@pytest.mark.parametrize("allowed, expected", [(range(8), 4), ([0, 4], 1), ([0, 1], 2), ([8, 9], 2)])
def test_the_hyper_threads_of_a_core_count_once(tmp_path, allowed, expected):
    write(tmp_path, {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)})
    assert cores.cores_from_sysfs(tmp_path, allowed) == expected


def test_efficiency_cores_do_not_count():
    apple = {"hw.nperflevels": 2, "hw.perflevel0.physicalcpu": 6, "hw.perflevel1.physicalcpu": 4, "hw.physicalcpu": 10}
    assert cores.cores_from_sysctl(lambda name: apple.get(name, 0)) == 6
    assert cores.cores_from_sysctl(lambda name: {"hw.physicalcpu": 4}.get(name, 0)) == 4


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, 16),
        ({"SLURM_CPUS_PER_TASK": "6"}, 6),
        ({"SLURM_CPUS_PER_TASK": "32"}, 16),
        ({"OMP_NUM_THREADS": "3", "SLURM_CPUS_PER_TASK": "6"}, 3),
        ({"OMP_NUM_THREADS": " 4,2"}, 4),
        ({"OMP_NUM_THREADS": "0"}, 16),
        ({"OMP_NUM_THREADS": "auto", "SLURM_CPUS_PER_TASK": ""}, 16),
        ({"WHOLESTEP_THREADS": "5", "OMP_NUM_THREADS": "3"}, 5),
    ],
)
def test_the_default_thread_count_follows_the_environment(monkeypatch, variables, expected):
    for name in ("WHOLESTEP_THREADS", "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cores, "_physical_cores", lambda: 16)
    monkeypatch.setattr(cores, "cgroup_quotas", lambda *paths: [])
    monkeypatch.setattr(settings, "_threads", None)
    assert settings.get_num_threads() == expected


def test_ranks_share_the_cores_but_not_what_slurm_gave_each(monkeypatch):
    monkeypatch.setattr(cores, "_physical_cores", lambda: 16)
    monkeypatch.setattr(cores, "cgroup_quotas", lambda *paths: [12])
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert [cores.usable_cores(sharers) for sharers in (2, 6, 64)] == [4, 2, 1]
