"""samestep.Loop against the plain PyTorch loop that it replaces."""

import copy
import difflib
import gc
import os
import signal
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import samestep
from support import tiny
from support.ranks import first_then_long, lines, run_main
from support.scripts import assert_exported, before_and_after, run_script, under_torchrun
from support.wandb_files import offline_files

BEFORE, AFTER = before_and_after("own-loop.md")
ROWS = TensorDataset(torch.randn(30, 4, generator=torch.Generator().manual_seed(0)), torch.arange(30))


@pytest.fixture(autouse=True)
def _own_excepthook(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.rare, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x, rows):
        for block in self.blocks:
            x = block(x)
        if (rows == 1).any():
            x = x + self.rare(x) * (rows == 1)[:, None]
        return self.head(x)


def loss(model, batch):
    return F.cross_entropy(model(*batch), batch[1] % 2, reduction="sum")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def plain(model, epochs=2, function=loss):
    optimizer, sampler = sgd(model), DistributedSampler(ROWS, num_replicas=1, rank=0)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(ROWS, 6, sampler=sampler):
            (function(model, batch) / len(batch[0])).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def started(model=None, **arguments):
    model = Net() if model is None else model
    loop = samestep.Loop(model, ROWS, 6, **{"epochs": 2, "dir": "run"} | arguments)
    loop.keep(optimizer=(optimizer := sgd(model)))
    return loop, optimizer


def fit(body=lambda loop, step: None, function=loss, model=None, **arguments):
    loop, optimizer = started(model, **arguments)
    results = []
    for step in loop:
        results.append(step.backward(function))
        optimizer.step()
        optimizer.zero_grad()
        if body(loop, step) == "break":
            break
    return results


def test_at_most_six_lines_of_the_manuals_loop_change():
    changes = [line for line in difflib.ndiff(BEFORE.splitlines(), AFTER.splitlines()) if line[2:].strip()]
    assert 0 < max(sum(line[0] == sign for line in changes) for sign in "+-") <= 6


@pytest.mark.parametrize(
    ("ranks", "memory"),
    [
        (1, "{}"),
        (2, "{}"),
        (3, "{}"),
        (2, "{shard: optimizer}"),
        (3, "{shard: full}"),
        (1, "{offload: true, recompute: true}"),
    ],
)
def test_it_ends_as_the_original(ranks, memory):
    under_torchrun(ranks, lambda: bool(run_script(AFTER)), f"memory={memory}", "batch.micro=5")
    assert_exported("runs/mine", run_script(BEFORE)["model"])


@pytest.mark.long
@pytest.mark.parametrize(("first", "second"), first_then_long([("full", "none"), ("none", "optimizer")]))
def test_killed_on_two_ranks_it_resumes_on_three(first, second):
    dying = (
        AFTER + "    if step.number == 14 and loop.rank:\n        __import__('os').kill(__import__('os').getpid(), 9)\n"
    )
    with pytest.raises((AssertionError, RuntimeError), match="a rank died|Connection"):
        under_torchrun(2, lambda: bool(run_script(dying)), f"memory.shard={first}", "checkpoint.every=4")
    counting = AFTER.replace("for step in loop:", "taken = []\nfor step in loop:\n    taken.append(step.number)")
    taken = under_torchrun(
        3, lambda: run_script(counting)["taken"], f"memory.shard={second}", "run.accept_changes=true"
    )[0]
    assert taken in (list(range(9, 28)), list(range(13, 28)))  # the save of step 12 may not have been finished
    assert_exported("runs/mine", run_script(BEFORE)["model"])
    assert "the script has changed" in Path("runs/mine/logs/rank-0.log").read_text()


def test_the_speech_example():
    model = tiny.speech("model", characters="AB", feat_extract_norm="layer", do_stable_layer_norm=True)
    rng, texts = np.random.default_rng(0), ["가나 다", "AB 라", "다라", "나"] * 3
    audio = [tiny.write_audio(f"{at}.wav", rng.normal(0, 0.2, (1, rng.integers(2400, 4800)))) for at in range(12)]
    table = tiny.write_table("train.csv", [{"audio": a, "text": t} for a, t in zip(audio, texts, strict=True)])
    before, after = before_and_after("examples/speech.md")
    under_torchrun(2, lambda: bool(run_script(after, model, table)), "batch.micro=3")
    assert_exported("runs/train", run_script(before, model, table)["model"])
    assert "DEPENDS" not in Path("runs/train/logs/rank-0.log").read_text()
    untrained = run_script(before.replace("range(3)", "range(0)"), model, table)["model"].lm_head
    pretrained = transformers.Wav2Vec2ForCTC.from_pretrained(model).lm_head
    assert untrained.out_features > pretrained.out_features
    assert torch.equal(untrained.weight[: pretrained.out_features], pretrained.weight)


def test_the_frames_example_scores_one_clip_at_a_time_on_four_ranks():
    clips = [(torch.randn(5, 40), torch.tensor(at % 2)) for at in range(27)]
    torch.save([clips[:20], clips[20:]], "clips.pt")
    before, after = before_and_after("examples/frames.md")
    scores, original = under_torchrun(4, lambda: run_script(after)["score"]), run_script(before)
    assert scores == pytest.approx([original["score"]] * 4, rel=1e-5)
    assert_exported("runs/train", original["model"].module)


@pytest.mark.parametrize(("ranks", "shard"), [(1, "none"), (2, "none"), (3, "full")])
def test_a_parameter_that_a_step_does_not_use_is_not_moved_by_momentum_or_decay(ranks, shard):
    under_torchrun(ranks, fit, f"memory.shard={shard}", "batch.micro=2")
    assert_exported("run", plain(Net()))


def test_an_unseeded_model_starts_as_on_rank_0_when_sharded():
    def script():
        model = Net()
        model.head.weight.data += int(os.environ["RANK"])
        fit(model=model)

    under_torchrun(2, script, "memory.shard=full")
    assert_exported("run", plain(Net()))


def test_terms_named_sums_and_logged_values():
    def named(model, batch):
        each = F.cross_entropy(model(*batch), batch[1] % 2, reduction="none")
        return {"loss": (each * (batch[1] % 3)).sum()} | (
            {"sevens": 10 * (batch[1] == 7).sum()} if 7 in batch[1] else {}
        )

    def script():
        size = lambda example: samestep.Size(terms=int(example[1] % 3))  # noqa: E731
        loop, optimizer = started(size=size, shuffle=False, epochs=1)
        means = []
        for step in loop:
            means.append(step.backward(named))
            step.log(twice=torch.tensor(2.0 * step.number))
            optimizer.zero_grad()
        return means, loop.evaluate(ROWS, named)

    (means, scores), other = under_torchrun(2, script, "log.every=2", "wandb.mode=offline", "run.dead_steps=null")
    assert (means, scores) == other
    expected = [named(Net(), ROWS[at : at + 6])["loss"].item() / 6 for at in range(0, 30, 6)]
    assert [mean["loss"] for mean in means] == pytest.approx(expected, rel=1e-5)
    assert [mean.get("sevens", 0) for mean in means] == [0, 10 / 6, 0, 0, 0]
    assert scores == pytest.approx({"loss": np.mean(expected), "sevens": 10 / 30}, rel=1e-5)
    records = lines("run/metrics.jsonl")
    assert [record["train/twice"] for record in records[:5]] == [2, 4, 6, 8, 10]
    assert (records[1]["train/sevens"], records[1]["train/lr"], records[5]["eval/sevens"]) == (10 / 12, 0.1, 10 / 30)
    assert offline_files("run")
    assert run_main("report", "run") == 0


def test_running_out_of_memory_cuts_finer_and_takes_the_same_step():
    calls = []

    def tight(model, batch):
        if len(calls) > 3 and len(batch[0]) > 2:
            raise torch.OutOfMemoryError("injected")
        return loss(model, batch)

    under_torchrun(1, lambda: fit(lambda loop, step: calls.append(step), tight))
    assert_exported("run", plain(Net()))


def test_a_step_that_is_not_finite_changes_nothing():
    model, seen = Net(), []

    def poisoned(model, batch):
        return loss(model, batch) * (torch.nan if len(seen) == 2 else 1)

    under_torchrun(1, lambda: fit(lambda *_: seen.append(copy.deepcopy(model.state_dict())), poisoned, model))
    torch.testing.assert_close(seen[2], seen[1], rtol=0, atol=0)
    assert not torch.equal(seen[3]["head.bias"], seen[2]["head.bias"])


def test_a_signal_saves_and_all_that_is_kept_resumes_with_the_bodys_random_numbers():
    def script(folder, stop_at=None):
        model, notes = Net(), {"draws": [], "seen": set(), "best": (np.float32(1), np.arange(2))}
        loop = samestep.Loop(model, ROWS, 6, epochs=2, dir=folder)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler, other = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6]), nn.Linear(1, 1, bias=False)
        nn.init.zeros_(other.weight)
        loop.keep(optimizer=optimizer, scheduler=scheduler, notes=notes, other=other)
        for step in loop:
            step.backward(loss)
            optimizer.step()
            scheduler.step()
            notes["draws"].append(torch.rand(()).item())
            notes["seen"].add(step.epoch)
            other.weight.data += step.ends_epoch
            if step.number == stop_at and loop.rank:
                os.kill(os.getpid(), signal.SIGTERM)
        return notes["draws"], notes["seen"], other.weight.item(), scheduler.get_last_lr()

    with pytest.raises(samestep.Stopped, match="saved at step 7"):
        under_torchrun(2, lambda: script("run", stop_at=7))
    resumed, straight = (under_torchrun(2, lambda folder=folder: script(folder)) for folder in ("run", "straight"))
    assert resumed[0] == resumed[1] == straight[0]
    assert (len(set(resumed[0][0])), *resumed[0][1:]) == (10, {1, 2}, 2, [pytest.approx(1e-4)])
    assert Path("run/model/model.safetensors").read_bytes() == Path("straight/model/model.safetensors").read_bytes()


def test_one_rank_may_stop_the_run_and_a_checkpoint_exports_without_the_script():
    results = under_torchrun(2, lambda: fit(lambda loop, step: loop.rank and step.number == 5 and loop.stop()))
    assert [len(each) for each in results] == [5, 5]
    assert run_main("export", "run", "--to", "other/model") == 0
    for folder in "run", "other":
        assert_exported(folder, plain(Net(), epochs=1))


def test_a_notebook_may_break_go_on_and_run_the_cell_again():
    loop, optimizer = started(settings={"wandb": {"mode": "disabled"}})
    handler, numbers = signal.getsignal(signal.SIGINT), []
    for _ in range(2):
        for step in loop:
            step.backward(loss)
            optimizer.step()
            numbers.append(step.number)
            if step.number == 3:
                break
        assert signal.getsignal(signal.SIGINT) is handler
    assert numbers == list(range(1, 11))
    assert fit(settings={"wandb.mode": "disabled"}) == []
    assert_exported("run", plain(Net()))
    freed = weakref.ref(loop)
    del loop, step
    gc.collect()
    assert freed() is None


def early_optimizer(kept):
    optimizer = sgd(model := Net())
    loop = samestep.Loop(model, ROWS, 6, dir="run", settings={"memory.shard": "full"})
    if kept:
        loop.keep(optimizer=optimizer)
    for step in loop:
        step.backward(loss)
        optimizer.step()


def outside_parameter():
    loop, scale = started()[0], nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([scale], 0.1)
    for step in loop:
        step.backward(lambda model, batch: loss(model, batch) * scale)
        optimizer.step()


def leaving_and_evaluating():
    loop, optimizer = started()
    for step in loop:
        step.backward(loss)
        optimizer.step()
        if step.number == 2 + loop.rank:
            break
    loop.evaluate(ROWS, loss)


def evaluating_alone():
    loop, _ = started()
    if loop.rank:
        os._exit(0)
    loop.evaluate(ROWS, loss)


def random_mean(model, batch):
    return loss(model, [batch[0] + torch.randn_like(batch[0]), batch[1]]) / len(batch[0])


def changing_the_dataset():
    for step in samestep.Loop(Net(), dataset := copy.copy(ROWS), 6):
        dataset.epoch = step.epoch
        step.backward(loss)


def loading_late():
    loop, _ = started(model := Net())
    model.head.bias.data += 1
    iter(loop)


def looping_over_epochs():
    loop, optimizer = started()
    for _ in range(2):
        for step in loop:
            step.backward(loss)
            optimizer.step()


def changing(change):
    model = Net()
    fit(lambda loop, _: change(model, loop.rank), model=model)


def adding_up():
    for step in started()[0]:
        step.backward(loss)
        step.backward(loss)


MISUSE = {
    "early optimizer": (2, lambda: early_optimizer(kept=True), "Create the optimizer after"),
    "early optimizer, not kept": (2, lambda: early_optimizer(kept=False), "Create the optimizer after"),
    "no backward": (
        2,
        lambda: [s.backward(loss) for s in started()[0] if os.environ["RANK"] == "0"],
        "without step.backward",
    ),
    "one leaves": (
        2,
        lambda: fit(lambda loop, step: loop.rank and step.number == 2 and "break"),
        "rank 1 has left the loop at step 2",
    ),
    "each leaves": (2, leaving_and_evaluating, "rank 0 has left the loop at step 2"),
    "one evaluates": (
        2,
        lambda: fit(lambda loop, _: loop.rank or loop.evaluate(ROWS, loss)),
        "rank 0 calls loop.evaluate",
    ),
    "one evaluates at the end": (2, evaluating_alone, "another rank has ended without that call"),
    "random mean": (1, lambda: fit(function=random_mean), "reduction='sum'"),
    "changed dataset": (1, changing_the_dataset, r"changed the dataset \(epoch\)"),
    "eval mean": (1, lambda: started()[0].evaluate(ROWS, lambda m, b: loss(m, b) / len(b[0])), "reduction='sum'"),
    "late weights": (1, loading_late, "changed between .*: head.bias"),
    "epoch loop": (1, looping_over_epochs, "covers all epochs"),
    "geometry": (4, fit, "batch.size is 6"),
    "twice": (1, adding_up, "add them up in one function"),
    "mean": (1, lambda: fit(function=lambda model, batch: loss(model, batch) / len(batch[0])), "reduction='sum'"),
    "tensor": (1, lambda: fit(function=torch.ones(())), "takes a function"),
    "outside": (1, outside_parameter, "not a parameter of the Loop's model"),
    "new layer": (1, lambda: changing(lambda model, _: model.add_module("more", nn.Linear(1, 1))), "more.bias"),
    "one freezes": (2, lambda: changing(lambda model, rank: model.head.requires_grad_(rank > 0)), "different"),
    "loader": (1, lambda: samestep.Loop(Net(), DataLoader(ROWS), 6), "DataLoader's dataset"),
    "wrapped": (1, lambda: started(nn.DataParallel(Net())), "plain model"),
    "setting": (1, lambda: started(settings={"optim.lr": 5e-5}), "optim.lr has no effect on a script"),
    "misspelt": (1, lambda: started(settings={"memory.shards": "full"}), "Did you mean memory.shard"),
    "number": (1, lambda: started()[0].keep(best=1.0), "into a dict"),
    "function": (1, lambda: started()[0].keep(notes={"f": print}), "notes/f is a builtin_function"),
    "late keep": (1, lambda: fit(lambda loop, _: loop.keep(notes={})), "before the loop's first step"),
}


@pytest.mark.parametrize("name", MISUSE)
def test_misuse_is_named_and_never_hangs(name):
    ranks, script, said = MISUSE[name]
    with pytest.raises(samestep.Refusal, match=said):
        under_torchrun(ranks, script)


@pytest.mark.parametrize("lost", ["optimizer", "scheduler"])
def test_an_optimizer_or_a_scheduler_that_is_not_kept_is_refused_before_its_first_update(lost):
    loop = samestep.Loop(model := Net(), ROWS, 6, steps=2, settings={"wandb.mode": "disabled"})
    things = {"optimizer": sgd(model)}
    things["scheduler"] = torch.optim.lr_scheduler.ReduceLROnPlateau(things["optimizer"])
    loop.keep(**{name: thing for name, thing in things.items() if name != lost})
    with pytest.raises(samestep.Refusal, match=rf"loop.keep\({lost}={lost}\)"):
        for step in loop:
            step.backward(loss)
            things["optimizer"].step()
    torch.testing.assert_close(model.state_dict(), Net().state_dict())


def test_a_step_whose_update_failed_is_taken_again_and_accumulation_by_hand_is_refused():
    loop, optimizer = started(settings={"wandb.mode": "disabled"})
    with pytest.raises(AssertionError):
        for step in loop:
            step.backward(loss)
            assert step.number != 2
            optimizer.step()
    with pytest.raises(samestep.Stopped):
        for step in loop:
            step.backward(loss)
            optimizer.step()
            os.kill(os.getpid(), signal.SIGINT)
    for step in loop:
        step.backward(loss)
        optimizer.step()
    assert_exported("run", plain(Net()))
    loop, optimizer = started(dir="other", steps=3, settings={"wandb.mode": "disabled"})
    with pytest.raises(samestep.Refusal, match="without optimizer.step"):
        for step in loop:
            step.backward(loss)
            if step.number % 2 == 0:
                optimizer.step()
    assert step.number == 2
    assert not list(Path("other").glob("checkpoints/*"))


@pytest.mark.parametrize("clear", ["at the top", "to zeros", "before the update"])
def test_a_step_may_be_dropped_by_clearing_its_gradient(clear):
    loop, optimizer = started(steps=6, settings={"wandb.mode": "disabled"})
    for step in loop:
        if clear == "at the top":
            optimizer.zero_grad()
        step.backward(loss)
        if step.number == 1 and clear != "before the update":
            if clear == "to zeros":
                optimizer.zero_grad(set_to_none=False)
            continue
        if step.number == 6:
            optimizer.zero_grad()
        optimizer.step()
    assert Path("run/checkpoints/step-00000006").is_dir()


@pytest.mark.parametrize(
    ("mistake", "said", "saved"),
    [("step", "without optimizer", 4), ("clear", "5 steps in a row", 8), ("clear and step", "5 steps in a row", 8)],
)
def test_gradients_that_get_lost_in_mid_run_end_it_after_a_save(mistake, said, saved):
    loop, optimizer = started(settings={"wandb.mode": "disabled"})
    with pytest.raises(samestep.Refusal, match=f"(?s){said}.*Step {saved} is saved"):
        for step in loop:
            step.backward(loss)
            if step.number > 3 and "clear" in mistake:
                optimizer.zero_grad()
            if step.number <= 3 or "step" not in mistake:
                optimizer.step()
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step-{saved:08}"]


def test_a_resume_restores_whatever_the_order_of_keep_and_refuses_a_changed_rate():
    def script(lr, steps, **more):
        loop = samestep.Loop(
            model := Net(), ROWS, 6, steps=steps, dir="run", settings={"wandb.mode": "disabled"} | more
        )
        loop.keep(optimizer=(optimizer := torch.optim.SGD(model.parameters(), lr)))
        scheduler, rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 10), []
        loop.keep(scheduler=scheduler, notes={"nested": {"rates": rates}})
        for step in loop:
            step.backward(loss)
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return rates

    script(1.0, 2)
    assert script(1.0, 3) == [0.1, 0.2, 0.3]
    with pytest.raises(samestep.Refusal, match="other values than when the run began"):
        script(0.5, 3)
    assert script(0.5, 4, run={"accept_changes": True}) == [0.1, 0.2, 0.3, 0.4]


def test_evaluate_reads_the_dataset_as_it_is_now():
    loop, rows = started(settings={"wandb.mode": "disabled"})[0], []
    for more in range(3), range(3, 8):
        rows += [ROWS[row] for row in more]
        assert loop.evaluate(rows, loss) == pytest.approx(loss(Net(), ROWS[: len(rows)]).item() / len(rows), rel=1e-5)


@pytest.mark.parametrize("at_top", first_then_long([True, False]))
def test_the_best_step_is_exported_when_sharded_and_patience_ends_the_loop(at_top):
    def script():
        loop, optimizer = started(settings={"eval": {"best": "closeness", "patience": 2}})
        done, sizes = [], set()

        def score(model, batch):
            sizes.add(len(batch[0]))
            return {"loss": loss(model, batch), "closeness": -abs(len(done) - 5) * len(batch[0])}

        for step in loop:
            if at_top:
                loop.evaluate(ROWS, score)
            step.backward(loss)
            optimizer.step()
            done.append(step.number)
            if not at_top:
                loop.evaluate(ROWS, score)
        return len(done), 3 in sizes, 1 in sizes

    assert under_torchrun(2, script, "memory.shard=full") == [(7 + at_top, True, False)] * 2
    assert_exported("run", plain(Net(), epochs=1))


def test_a_named_mean_and_gradients_cleared_too_soon_are_refused():
    with pytest.raises(samestep.Refusal, match="returns 'size' as a mean"):
        for step in started(steps=1, settings={"wandb.mode": "disabled"})[0]:
            step.backward(lambda model, batch: {"loss": loss(model, batch), "size": batch[0].abs().mean()})
    loop, optimizer = started(steps=1, settings={"wandb.mode": "disabled"})
    with pytest.raises(samestep.Refusal, match="found no gradients"):
        for step in loop:
            step.backward(loss)
            optimizer.zero_grad()
            optimizer.step()


def test_a_resumed_loop_may_find_its_best_step_before_its_first_backward():
    settings = {"eval.best": "loss", "wandb.mode": "disabled"}
    fit(steps=5, settings=settings)
    loop, optimizer = started(steps=6, settings=settings)
    for step in loop:
        loop.evaluate(ROWS, loss)
        step.backward(loss)
        optimizer.step()
    assert_exported("run", plain(Net(), epochs=1))
