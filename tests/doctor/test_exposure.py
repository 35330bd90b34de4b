"""Warnings of the known defects that a version and a shape are exposed to."""

import pytest

from atf.conf.siteconf import SiteConf
from atf.defects import Trait
from atf.defects.acceptance import Acceptance
from atf.doctor import diagnose, exposure
from atf.slurm.version import Version

GPUS = "Name=gpu File=/dev/nvidia[0-1]"
UNEVEN = "Name=mps Count=100 File=/dev/nvidia0\nName=mps Count=300 File=/dev/nvidia1"
BOUND = "Name=gpu File=/dev/nvidia0 Cores=0-3\nName=gpu File=/dev/nvidia1 Cores=4-7"


def warnings(folder, version):
    diagnosis = diagnose.of_files(folder, Version.parse(version))
    assert diagnosis.verdict == "healthy"
    return {
        finding.id.removeprefix(exposure.PREFIX)
        for finding in diagnosis.accepting(Acceptance(["none"])).findings
    }


@pytest.mark.parametrize(
    ("defect", "node", "gres", "version", "exposed"),
    [
        ("shared-gpu-granted-whole", "gpu:2,mps:200", GPUS, "22.05.8", True),
        ("shared-gpu-granted-whole", "gpu:2,mps:200", GPUS, "23.11", True),
        ("shared-gpu-granted-whole", "gpu:2,mps:200", GPUS, "23.11.5", False),
        ("shared-gpu-granted-whole", "gpu:a:2,mps:200", f"{GPUS} Type=a", "22.05.8", False),
        ("shared-gpu-granted-whole", "gpu:2", GPUS, "22.05.8", False),
        ("share-exceeds-gpu", "gpu:2,mps:400", f"{GPUS}\n{UNEVEN}", "26.05.5", True),
        ("restart-forgets-shared-gpu", "gpu:2,mps:200", BOUND, "26.05.5", False),
        ("share-exceeds-gpu", "gpu:2,mps:400", GPUS, "26.05.5", False),
        ("enforce-binding-wrong-socket", "gpu:2", BOUND, "24.11.5", True),
        ("enforce-binding-wrong-socket", "gpu:2", "AutoDetect=nvidia", "24.11.5", True),
        ("enforce-binding-wrong-socket", "gpu:2", GPUS, "24.11.5", False),
        ("step-loses-gpu-of-other-socket", "gpu:2", BOUND, "24.11.5", False),
    ],
)
def test_both_version_and_shape_must_fit(write, defect, node, gres, version, exposed):
    assert (defect in warnings(write(f"Gres={node}", gres), version)) == exposed


def test_a_partitions_own_setting_exposes_too(write):
    partition = "PartitionName=p Nodes=ALL SelectTypeParameters=CR_Socket"
    folder = write("Gres=gpu:2", BOUND, more=partition)
    assert "step-loses-gpu-of-other-socket" in warnings(folder, "24.11.5")


def test_only_what_gives_a_gpu_twice_or_shows_it_is_harmful(write):
    site = SiteConf.read(write("Gres=gpu:2,mps:200", GPUS))
    exposed = exposure.check(site, Version(26, 5, 5))
    found = {each.id for each in exposed if exposure.is_harmful(each, site)}
    assert found == {"defect:restart-forgets-shared-gpu"}


def test_every_trait_can_be_told_from_the_files(write):
    site = SiteConf.read(write("Gres=gpu:2", GPUS))
    shared = exposure.traits_of_site(site, Version(26, 5, 5))
    assert {*shared, *exposure.traits(site.groups[0])} == set(Trait)
