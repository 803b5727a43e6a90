import asyncio

import pytest

from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.loading import load_connectome_model, save_connectome_model
from models.connectome.tangent.fit import fit_tangent
from tests.support.service import in_process


@pytest.fixture(scope="package")
def everyone():
    return simulate_cohort(160, sites=4, effect=0.2)


@pytest.fixture(scope="package")
def new_site(everyone):
    return everyone.take([site == "site-4" for site in everyone.sites])


@pytest.fixture(scope="package")
def unseen(everyone):
    """Thirty further subjects of the three training sites."""
    return everyone.take([row >= 120 and site != "site-4" for row, site in enumerate(everyone.sites)])


@pytest.fixture(scope="package")
def checkpoint(everyone, tmp_path_factory):
    training = everyone.take([row < 120 and site != "site-4" for row, site in enumerate(everyone.sites)])
    folder = tmp_path_factory.mktemp("tangent")
    save_connectome_model(folder, fit_tangent(training, width=32), {}, "")
    return str(folder)


@pytest.fixture(scope="package")
def model(checkpoint):
    return load_connectome_model(checkpoint, "cpu")


@pytest.fixture(scope="module")
def client(checkpoint, tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("service"), connectome=checkpoint) as client:
        yield client


@pytest.fixture
def inline(client, model, monkeypatch):
    """The client, with its workers' jobs run in this process, where they see the limits that a test sets."""

    async def run(job, *arguments):
        return await asyncio.to_thread(job, model, *arguments)

    monkeypatch.setattr(client.app.state.service.connectomes.workers, "run", run)
    return client


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("service")) as client:
        yield client
