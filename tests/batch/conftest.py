import pytest
from batch.jobs import Job


@pytest.fixture
def job(command, tiny_llama, tmp_path):
    return Job(command, tiny_llama, tmp_path)
