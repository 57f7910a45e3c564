"""The rows and the trainer that the tests of both orchestrators gate."""

import pandas as pd


class SmallPipeline:
    """Each release takes 40% of the budget, so a cohort affords two and refuses the third."""

    def __init__(self, project):
        self.project = project
        self.trained = []
        # A Gaussian costs α/2σ² = 3/1.69 at order 6, and ε 8 at δ 1e-9 leaves room for 4.396.
        project.edit(
            dataset={"retention_days": 4, "rows_per_day": 3},
            model={"window_days": 2, "sample_rate": 1.0, "steps": 1, "noise_multiplier": 1.3},
        )
        project.store(project.rows(0, 1, 2))

    def load(self, window):
        return pd.read_parquet(self.project.folder / "data/events")

    def train(self, grant):
        """Stands where training.fit would, so that most tests need no torch."""
        self.trained.append(grant.start("training").rows)
        grant.trained(lambda model: b"weights of release %d" % grant.release)
