import pytest


@pytest.fixture
def ledger_url(either_url):
    return either_url
