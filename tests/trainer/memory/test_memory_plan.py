import json
import re
from pathlib import Path

import pytest
import transformers

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.configs.typed import parse_bytes
from samestep.launch.check import check
from samestep.launch.cli import main
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.memory.trace import Tracker
from samestep.trainer.memory.usage import host_room
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.plan import Plan
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.model import create_model
from support import tiny
from support.ranks import train
from support.toy import toy

GIB = 2**30


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model of xlm-roberta-large's width and vocabulary, with 4 of its 24 layers. It has no weights to load."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16, "intermediate_size": 4096}
    transformers.XLMRobertaConfig(**sizes, vocab_size=250_002, max_position_embeddings=514).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    file = tiny.write_table(folder / "train.csv", [{"text": "x" * 600, "label": at % 2} for at in range(64)])
    settings = {"device": "cuda", "precision": "fp16", "model": {"name": str(folder)}, "data": {"train": file}}
    return lambda *overrides: load(settings, overrides)


@pytest.mark.parametrize("name", ["classification", "answers", "t5", "ctc_layer_norm"])
def test_the_trace_is_what_real_tensors_take(cases, name):
    task = create_task(cases[name].config("optim.name=adamw", "batch.micro=6"))
    sources, model = open_sources(task, Mesh(), ["train"]), create_model(task)
    estimate = Estimator(task, lambda: create_model(task), sources, Mesh()).estimate(Plan(budget=2**30, micro=6))
    batch, tracker = task.collate(sources["train"].load_all(sources["train"].known.longest(6))), Tracker()
    task.loss(model.train(), batch).backward()
    tracker.ignore([*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())])
    with tracker:
        task.loss(model, batch).backward()
    assert not estimate.rough
    assert estimate.activations == pytest.approx(tracker.peak, rel=0.1)
    assert estimate.optimizer == 2 * estimate.gradients == 8 * sum(p.numel() for p in model.parameters())


def test_the_plan_goes_down_the_ladder_as_memory_shrinks_and_allocates_nothing(large):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def chosen(limit, gpus):
        facts = check(large(f"memory.limit={limit}GiB"), gpus, 1)
        assert facts["fits"]
        assert facts["peak_bytes"] <= limit * GIB
        assert facts["memory"]["whole_state"] == pytest.approx(16 * 307.9e6, rel=1e-3)
        return facts["setting"]

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = peak()
    plain = {"shard": "none", "within_node": False, "offload": False, "recompute": False}
    assert chosen(40, 1) == plain | {"budget": 32 * 512}
    smaller = chosen(7, 1)
    assert smaller.items() >= plain.items()
    assert 2048 <= smaller["budget"] < 32 * 512
    assert (chosen(6, 8)["shard"], chosen(6, 8)["offload"]) == ("optimizer", False)
    assert chosen(5, 1)["offload"]
    assert peak() - before < GIB / 2


def test_what_the_user_set_stays_and_a_shortfall_comes_with_advice(large, capsys):
    from samestep.configs.load import dump

    assert (
        check(large("memory={limit: 40GiB, shard: full, recompute: true}"), 2, 2)["setting"].items()
        >= {"shard": "full", "recompute": True, "within_node": True}.items()
    )
    Path("my.yaml").write_text(dump(large("memory={limit: 5GiB, offload: false}")))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(["check", "my.yaml", "--json"])
    output = capsys.readouterr()
    facts = json.loads(output.out)
    assert (facts["fits"], facts["setting"]["offload"]) == (False, False)
    assert all(word in output.err for word in ("short", "LoRA", "freezing", "more GPUs", "memory.offload", "--cpu"))


def test_only_a_certain_shortfall_refuses_a_run(cases):
    case = cases["classification"]
    least = check(case.config("memory.limit=2KiB"), 1, 1)["peak_bytes"]
    with pytest.raises(Refusal, match="It does not fit"):
        train(case.config(f"memory.limit={least // 2}"))
    train(case.config(f"memory.limit={int(least * 0.95)}"))
    assert case.error() < 1e-5


def test_a_model_that_cannot_be_traced_gets_a_rough_estimate(capsys):
    facts = check(toy("task=support.toy:Toy"), 1, 1)  # it branches on a tensor's values
    assert facts["memory"]["rough"]
    assert "rough estimate" in capsys.readouterr().out


def test_generation_counts_towards_eval(cases):
    greedy, beams = (check(cases["t5"].config(f"eval.beams={n}"), 1, 1)["memory"]["eval_activations"] for n in (1, 8))
    assert beams > 2 * greedy


def test_the_tightest_cgroup_above_the_process_limits_it():
    for folder, limit in ("cg/job", 5000), ("cg/job/step", "max"):
        Path(folder).mkdir(parents=True)
        Path(folder, "memory.max").write_text(f"{limit}\n")
        Path(folder, "memory.stat").write_text("anon 1000\nfile 3000\n")
    Path("own").write_text("0::/job/step\n")
    assert host_room(Path("own"), Path("cg")) == 4000


def test_amounts():
    written = ["11GiB", "11 GiB", "11G", "11gb", "1.5MiB", "4096", "lots"]
    assert list(map(parse_bytes, written)) == [11 * GIB] * 3 + [11 * 10**9, 1572864, 4096, None]
    with pytest.raises(Refusal, match="an amount with a unit"):
        toy("memory.limit=11")
