"""One rank of a peer that is made for its task: TRL or sentence-transformers. speed.py starts it under torchrun."""

import itertools
from typing import Any

import datasets
import torch
import transformers

from peers import Peer, Ticks, in_given_order, main, train_and_save, trainer_arguments  # isort: skip


def _dataset(rows: list[dict[str, Any]]) -> Any:
    return datasets.Dataset.from_list([{name: row[name] for name in row if name != "length"} for row in rows])


def _with_trl(kind: Any, peer: Peer, settings: Any, dataset: Any) -> None:
    from trl.trainer import utils

    utils._use_triton = lambda _: True  # as on a GPU, it then projects only the positions that have a target
    tokenizer, ticks = transformers.AutoTokenizer.from_pretrained(peer.workload.model), [Ticks(peer)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = {"args": settings, "train_dataset": dataset, "processing_class": tokenizer, "callbacks": ticks}
    train_and_save(in_given_order(kind, peer)(peer.create_model(), **given))


def sft(peer: Peer) -> None:
    import trl

    rows, arguments = peer.ordered_rows(), trainer_arguments(peer)
    if peer.spec.get("packed"):
        rows, arguments["gradient_accumulation_steps"] = _packed(peer, rows)
    settings = trl.SFTConfig(**arguments, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    _with_trl(trl.SFTTrainer, peer, settings, _dataset(rows))


def _packed(peer: Peer, rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], int]:
    """TRL's packing of the timed rows, and the passes with which a step has about as many tokens as before."""
    import trl

    batch, rows_at_once = peer.workload.batch, peer.ranks * peer.spec["micro"]
    blocks = trl.pack_dataset(_dataset(rows[batch:]), peer.workload.max_length, "bfd").to_list()
    passes = max(round(len(blocks) / (len(rows) // batch - 1) / rows_at_once), 1)
    first = itertools.islice(itertools.cycle(rows[:batch]), passes * rows_at_once)
    return [row | {"seq_lengths": [peer.length(row)]} for row in first] + blocks, passes


def dpo(peer: Peer) -> None:
    """As in samestep, the reference's log-probabilities are computed before the first step."""
    import trl

    settings = trl.DPOConfig(**trainer_arguments(peer), precompute_ref_log_probs=True)
    rows = _dataset(peer.ordered_rows()).to_list()  # TRL's ranks exchange them by a file beside the dataset's own
    stored = datasets.Dataset.from_generator(lambda: iter(rows), cache_dir=str(peer.folder / "datasets"))
    _with_trl(trl.DPOTrainer, peer, settings, stored)


def sentence_transformers(peer: Peer) -> None:
    """With `tokens`, the cached loss, in passes of that many. Without, the plain loss in one pass."""
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    class InGivenOrder(library.SentenceTransformerTrainer):  # type: ignore[misc]
        def get_batch_sampler(self, dataset: Any, batch_size: int, drop_last: bool, *_: Any, **__: Any) -> Any:
            return torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(dataset), batch_size, drop_last)

    model = library.SentenceTransformer(peer.workload.model, device=peer.spec["device"])
    model.transformers_model.pooler.requires_grad_(False)
    if tokens := peer.spec.get("tokens"):
        loss = losses.CachedMultipleNegativesRankingLoss(
            model, mini_batch_num_tokens=tokens, gather_across_devices=True
        )
    else:
        loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    settings = library.SentenceTransformerTrainingArguments(**trainer_arguments(peer))
    train_and_save(InGivenOrder(model, settings, _dataset(peer.ordered_rows()), loss=loss, callbacks=[Ticks(peer)]))


if __name__ == "__main__":
    main(sft, dpo, sentence_transformers)
