import shutil

import pytest

from tests.ledger.helpers import publish


@pytest.fixture
def ledger_url(either_url):
    return either_url


@pytest.fixture(scope="session")
def _history(tmp_path_factory, project_in):
    project = project_in(tmp_path_factory.mktemp("history"))
    gate = project.init(dataset={"retention_days": 4}, model={"window_days": 2})
    for number in range(3):
        publish(gate, project.day(number), project.rows(number))
        assert project.cli("export", f"day{number}.jsonl").code == 0
    (project.folder / "ledger.db").unlink()
    return project


@pytest.fixture
def used(_history, project):
    """A project after three daily retrains, with each day's export as ``day<n>.jsonl``.

    Entries: 1 init, 2 policy, and from 3, 7 and 11 a binding, a release, its start and its end.
    """
    shutil.copytree(_history.folder, project.folder, dirs_exist_ok=True)
    project.edit(dataset={"retention_days": 4}, model={"window_days": 2})
    assert project.cli("restore", "day2.jsonl").code == 0
    return project
