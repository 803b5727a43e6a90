import pytest

from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.tangent.fit import fit_tangent


@pytest.fixture(scope="package")
def everyone():
    return simulate_cohort(280, sites=4, effect=0.06)


@pytest.fixture(scope="package")
def known(everyone):
    """Subjects of the three training sites."""
    return everyone.take([site != "site-4" for site in everyone.sites])


@pytest.fixture(scope="package")
def new_site(everyone):
    return everyone.take([site == "site-4" for site in everyone.sites])


@pytest.fixture(scope="package")
def training(known):
    return known.take(slice(150))


@pytest.fixture(scope="package")
def unseen(known):
    return known.take(slice(150, None))


@pytest.fixture(scope="package")
def tangent(training):
    return fit_tangent(training)
