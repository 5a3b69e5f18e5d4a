"""How far each trainer's update is from that of one whole batch, when it cuts the batch in four.

Usage: python bench/accumulation.py

One step of SGD on 12 uneven rows, with tiny random models in fp32 and without dropout. The right update is that of the
model's own loss on all rows at once. The Trainer and Lightning run as their manuals show.
"""

import contextlib
import copy
import io
import tempfile
from collections.abc import Iterator
from typing import Any

import lightning
import torch
import transformers
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

Row = dict[str, Tensor]

_ROWS, _MICRO, _WORDS = 12, 3, 30
_SMALL = {"vocab_size": _WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def models() -> Iterator[tuple[str, Any, list[Row]]]:
    def tokens(least: int = 3, most: int = 30) -> Tensor:
        return torch.randint(1, _WORDS, (int(torch.randint(least, most, ())),))

    def built(kind: Any, **settings: Any) -> Any:
        config = kind.config_class(**_SMALL | settings)
        rates = [key for key, value in vars(config).items() if "drop" in key and isinstance(value, float)]
        config.update(dict.fromkeys(rates, 0.0))
        return kind(config)

    texts = [tokens() for _ in range(_ROWS)]
    bert = built(transformers.BertForSequenceClassification, intermediate_size=64)
    yield "BERT, classes", bert, [{"input_ids": ids, "labels": ids[0] % 2} for ids in texts]
    t5 = built(transformers.T5ForConditionalGeneration, d_ff=64, d_kv=16, decoder_start_token_id=0)
    yield "T5", t5, [{"input_ids": ids, "labels": tokens()} for ids in texts]
    ctc = built(
        transformers.Wav2Vec2ForCTC,
        **{"intermediate_size": 64, "conv_dim": [16] * 7, "mask_time_prob": 0.0, "ctc_loss_reduction": "mean"},
    )
    yield "wav2vec2, CTC", ctc, [{"input_values": torch.randn(16_000), "labels": tokens(most=15)} for _ in texts]
    llama = built(transformers.LlamaForCausalLM, intermediate_size=64)
    yield "Llama", llama, [{"input_ids": ids, "labels": ids} for ids in texts]


def collate(rows: list[Row]) -> Row:
    batch = {
        name: pad_sequence([row[name].view(-1) for row in rows], True, -100 * (name == "labels")) for name in rows[0]
    }
    return batch | ({"attention_mask": batch["input_ids"] > 0} if "input_ids" in batch else {})


def whole(model: Any, rows: list[Row], folder: str) -> None:
    model(**collate(rows)).loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()


def trainer(model: Any, rows: list[Row], folder: str) -> None:
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=_MICRO,
        gradient_accumulation_steps=_ROWS // _MICRO,
        **{"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1},
        **{"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
    )
    transformers.Trainer(model, settings, collate, rows).train()


def in_lightning(model: Any, rows: list[Row], folder: str) -> None:
    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Row) -> Any:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 1)

    (module := Module()).model = model
    made = lightning.Trainer(accelerator="cpu", max_steps=1, accumulate_grad_batches=_ROWS // _MICRO, barebones=True)
    made.fit(module, torch.utils.data.DataLoader(rows, _MICRO, collate_fn=collate))  # type: ignore[arg-type]


def error_of(train: Any, model: Any, rows: list[Row]) -> str:
    def update(by: Any) -> Tensor:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            by(trained := copy.deepcopy(model), rows, folder)
        return (parameters_to_vector(trained.parameters()) - parameters_to_vector(model.parameters())).detach()

    got, right = update(train), update(whole)
    return f"{got.norm() / right.norm():.2f} times as long, off by {(got - right).norm() / right.norm():.1%}"


if __name__ == "__main__":
    torch.manual_seed(0)
    lines = [f"| {name} | {error_of(trainer, *case)} | {error_of(in_lightning, *case)} |" for name, *case in models()]
    print("| Model | Trainer | Lightning |", "|---|---|---|", *lines, sep="\n")
