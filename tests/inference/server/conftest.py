import pytest
from agent_model import Stage, agent_model
from serving import scripted, wait_for


@pytest.fixture(scope="session")
def shared_stage():
    model = agent_model()
    with scripted(model, max_queue=2) as server:
        yield Stage(server, model)


@pytest.fixture
def stage(shared_stage):
    shared_stage.say("Yes.")
    yield shared_stage
    wait_for(lambda: not shared_stage.engine.open)
