import json
import re
import weakref
from pathlib import Path

import pytest
import torch
import transformers

from samestep.configs.errors import Refusal
from samestep.configs.load import dump, load
from samestep.configs.typed import parse_bytes
from samestep.launch.check import check
from samestep.launch.cli import main
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.memory.planner import Planner
from samestep.trainer.memory.repeats import Repeat
from samestep.trainer.memory.trace import Tracker
from samestep.trainer.memory.usage import host_room, limit_of
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.plan import Plan
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.model import create_model
from support import tiny
from support.ranks import first_then_long, run_main, train
from support.toy import Toy, toy, weights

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
    estimate = Estimator(task, sources, Mesh(), lambda: create_model(task)).estimate(Plan(budget=2**30, micro=6))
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
    plain |= {"tiles": False, "offload_activations": False, "context_parallel": 1}
    assert chosen(40, 1) == plain | {"budget": 32 * 512}
    smaller = chosen(7, 1)
    assert smaller.items() >= plain.items()
    assert 2048 <= smaller["budget"] < 32 * 512
    assert (chosen(6, 8)["shard"], chosen(6, 8)["offload"]) == ("optimizer", False)
    assert chosen(5, 1)["offload"]
    assert peak() - before < GIB / 2


def test_what_the_user_set_stays_and_a_shortfall_comes_with_advice(large, capsys):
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


@pytest.mark.parametrize("reading", [{}, {"stream": True}, {"weights": [1, 1]}])
def test_on_a_cpu_rows_behind_a_long_prompt_get_larger_passes_than_others_of_their_length(reading):
    def budget(layout):
        for name in "ab":
            rows = ({"text": layout.format(f"{name}{at:02}", "the cat " * 40), "answer": "yes"} for at in range(32))
            Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        data = {"train": ["a.jsonl", "b.jsonl"], "input": "text", "target": "answer", "max_length": 400} | reading
        config = load({"task": "causal_lm", "model": {"name": str(model)}, "data": data, "batch": {"size": 64}}, [])
        return check(config, 1, 1, shown=False)["setting"]["budget"]

    model = tiny.llama("llama")
    assert budget("{1}{0}") > 2 * budget("{0}{1}")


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


@pytest.mark.parametrize(("name", "recompute"), first_then_long([("plain_text", False), ("t5", True)]))
def test_a_deep_model_is_estimated_from_its_first_blocks(cases, name, recompute, monkeypatch):
    deeper = (
        "model.config={num_layers: 9, num_decoder_layers: 8}" if name == "t5" else "model.config.num_hidden_layers=9"
    )
    task, calls = create_task(cases[name].config(deeper, "model.lora.rank=2")), []
    sources, plan = open_sources(task, Mesh(), ["train"]), Plan(budget=2**30, recompute=recompute)
    monkeypatch.setattr(task, "model_key", lambda: None)
    monkeypatch.setattr(Repeat, "forward", lambda *a, own=Repeat.forward, **k: calls.append(1) or own(*a, **k))
    quick = Estimator(task, sources, Mesh()).estimate(plan)
    monkeypatch.setattr("samestep.trainer.memory.trace.find_stacks", lambda *_: [])
    whole = Estimator(task, sources, Mesh()).estimate(plan)
    assert len(calls) == (13 if name == "t5" else 7)
    assert quick.activations == pytest.approx(whole.activations, rel=0.03)


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """The shapes of Qwen3-8B and of Llama 3 70B, with LoRA on rows of 2,048 tokens. They have no weights."""
    root = tmp_path_factory.mktemp("big")
    shapes = {
        "8b": (transformers.Qwen3Config, 151_936, 4096, 12_288, 36, 32),
        "70b": (transformers.LlamaConfig, 128_256, 8192, 28_672, 80, 64),
    }
    keys = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    for name, (kind, *sizes) in shapes.items():
        kind(**dict(zip(keys, sizes, strict=True)), num_key_value_heads=8, dtype="bfloat16").save_pretrained(
            root / name
        )
        tiny.tokenizer().save_pretrained(root / name)
    file = tiny.write_table(root / "train.csv", [{"text": "x" * 2100}] * 32)
    settings = {"task": "causal_lm", "device": "cuda", "data": {"train": file, "target": None, "max_length": 2048}}
    return lambda name, *more: load(
        settings, [f"model={{name: {root / name}, lora: {{rank: 16}}}}", "precision=bf16", *more]
    )


@pytest.mark.parametrize(("limit", "dtype"), first_then_long([(11, "nf4"), (24, "auto")]))
def test_lora_on_8b_fits_a_small_card_without_offload(big, limit, dtype):
    facts = check(big("8b", f"memory.limit={limit}GiB", f"model.frozen_dtype={dtype}"), 1, 1)
    assert (facts["fits"], facts["setting"]["offload"]) == (True, False)
    linear, embeddings = 6.946e9, 1.245e9
    per_weight = 4.127 / 8 if dtype == "nf4" else 2  # the bits that the QLoRA paper gives
    assert facts["memory"]["weights"] == pytest.approx(linear * per_weight + embeddings * 2 + 43.6e6 * 4, rel=0.005)


@pytest.mark.long
def test_4_bits_are_suggested_but_never_chosen(big):
    facts = check(big("8b", "memory={limit: 11GiB, offload: false}"), 1, 1)
    assert not facts["fits"]
    assert "model.frozen_dtype=nf4" in facts["problem"]


@pytest.mark.long
def test_lora_on_70b_needs_little_more_host_memory_than_its_files_and_slurm_is_asked_for_that(big, capsys):
    config, stored = big("70b", "memory.limit=80GiB"), 2 * 70.55e9
    facts = check(config, 8, 1)
    assert facts["fits"]
    assert stored < facts["memory"]["host"] < 1.2 * stored
    Path("my.yaml").write_text(dump(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("samestep.launch.check.download", lambda _: None)
        assert run_main("slurm", "my.yaml", "--gpus", "8") == 0
        asked = int(re.search(r"#SBATCH --mem=(\d+)G", capsys.readouterr().out)[1]) * GIB
        assert facts["memory"]["host"] < asked < 1.5 * stored
        assert run_main("slurm", "my.yaml", "--gpus", "8", "memory.offload=true", "slurm.memory=64G") == 2
        assert "does not fit in host memory" in capsys.readouterr().err


def test_recomputing_within_nodes_comes_before_sharding_across_them(large):
    task, mesh = create_task(large()), Mesh(4, 2, device_type="cuda")
    planner = Planner(task, open_sources(task, Mesh(), ["train"]), mesh)
    order = [(plan.shards(mesh) > 2, plan.recompute) for plan in planner.candidates() if not plan.offload]
    assert order == sorted(order)
    assert len(set(order)) == 4


def test_an_earlier_runs_model_does_not_count_against_the_host():
    """As when --debug reloads a large model."""
    (model := torch.nn.Module()).weight = torch.empty(2**29)
    vars(model)["cycle"], earlier = model, weakref.ref(model)
    del model
    limit_of(toy().memory, Mesh(), torch.device("cpu"))
    assert earlier() is None


@pytest.mark.parametrize(("reaches_it", "builds"), [(None, 1), ("by the task", 2), ("by a hook", 2)])
def test_a_large_model_that_needs_its_weights_is_built_once_unless_a_trace_reaches_it(reaches_it, builds, monkeypatch):
    monkeypatch.setattr("samestep.trainer.export.model._QUICK", 0)
    built = []

    class Traceable(Toy):
        def loss(self, model, batch):
            return model.head(model.first(batch["x"])).square().sum()

    class Loaded(Traceable):
        def model(self):
            assert torch.get_default_device().type != "meta"  # as `from_pretrained` does
            built.append(model := super().model())
            if reaches_it == "by the task":
                self.head = model.head
            if reaches_it == "by a hook":
                model.first.register_forward_hook(lambda _, __, output: output + 0 * model.rare(output))
            return model

    train(toy("optim.name=sgd", "run.steps=2"), 1, Loaded)
    train(toy("optim.name=sgd", "run={steps: 2, dir: usual}"), 1, Traceable)
    assert (len(built[:-1]), weights().equal(weights("usual"))) == (builds, True)  # the last is for the export
