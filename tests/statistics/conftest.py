import pytest

from dp_gate import Gaussian


@pytest.fixture
def reserve(project):
    """Reserves a release of one statistic from a real gate whose budget never runs out."""

    def reserve(rows, name, mechanism=None, **dataset):
        if not (project.folder / "ledger.db").exists():
            budget = {"epsilon": 1e6, "delta": 1e-9, "delta_share": 0.5}
            project.init(dataset={"budget": budget, "order": 2, **dataset})
        mechanisms = {name: mechanism or Gaussian(noise_multiplier=0.01)}
        return project.gate.reserve("ranker", day=project.day(0), rows=rows, mechanisms=mechanisms)

    return reserve
