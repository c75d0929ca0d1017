import pytest
from starlette.testclient import TestClient

from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.dashboard.store import DashboardStore


@pytest.fixture
def store(store):
    return DashboardStore(store.path)


@pytest.fixture
def connect(store):
    def client(access=None, prefix="", address="http://localhost:6116"):
        return TestClient(create_app(store, access or Access(), prefix), address)

    return client


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def ask(client):
    def answer(route, **question):
        response = client.post(f"/api/{route}", json=question)
        assert response.status_code == 200, response.text
        return response.json()

    return answer
