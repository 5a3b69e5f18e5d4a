import gc
import os
import sys

os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))  # see support/gpu.py
# Before any library reads them. Ranks are forked from this process, so it must start no thread pools.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    PYTHONPATH=os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])),
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
UNWANTED = "WANDB_API_KEY", "USE_HUB_KERNELS", "PYTHONDONTWRITEBYTECODE"  # the last slows every process that starts
for name in [name for name in os.environ if name.startswith("SLURM_") or name in UNWANTED]:
    del os.environ[name]

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from samestep.launch.process import quieten_libraries  # noqa: E402

quieten_libraries()
# The first backward pass starts a thread for each device, and fake tensors make a CUDA build pretend to have one.
torch.ones((), requires_grad=True).backward()
pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="run tests/gpu on this machine's GPUs, not the stand-in")


def pytest_configure(config):
    if config.getoption("--real-gpus") and not hasattr(config, "workerinput"):
        from support.gpu import RealGpus

        if not RealGpus().count:
            raise pytest.UsageError("PyTorch sees no GPU. `make test` runs these tests on the stand-in.")


def pytest_collection_finish():
    gc.freeze()  # or each full collection visits a million objects of the libraries


@pytest.fixture(scope="session")
def gpus(request):
    from support.gpu import RealGpus, StandIns

    return RealGpus() if request.config.getoption("--real-gpus") else StandIns()


@pytest.fixture(scope="session")
def stand_ins(request):
    """For tests that set up or inspect the card."""
    if request.config.getoption("--real-gpus"):
        pytest.skip("needs the stand-in GPU")
    return request.getfixturevalue("gpus")


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    for variable in ("SAMESTEP_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[variable] = str(tmp_path_factory.mktemp(variable.lower()))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if "WANDB_SERVICE" in os.environ:  # a forked rank cannot use this process's connection to it
        sys.modules["wandb"].teardown()


@pytest.fixture
def untraced(monkeypatch):
    """For tests that are not about memory. Tracing a tiny model for its plan would take a third of their time."""
    monkeypatch.setattr("samestep.trainer.memory.estimate.Estimator._activations", lambda *_: (0, False, 0))


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    from support.cases import Cases

    return Cases(tmp_path_factory.mktemp("cases"))
