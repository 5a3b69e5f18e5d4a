"""How a model turns its tokens' states into one vector, as the files of sentence-transformers say."""

import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from samestep.tasks import Pretrained, Refusal

_MODULES, _SETTINGS, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_KIND = "sentence_transformers.models."  # every version reads the modules by these names
_MEAN_POOLING = [
    {"idx": 0, "name": "0", "path": "", "type": f"{_KIND}Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": f"{_KIND}Pooling"},
]


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(dim=1) / weights.sum(dim=1)


#: Each mode's flag in older files, and its function of states and a mask that are padded on the right.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states, _: states[:, 0]),
    "max": ("max_tokens", lambda states, mask: states.masked_fill(mask == 0, -torch.inf).max(dim=1).values),
    "mean": ("mean_tokens", _weighted),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states, mask: _weighted(states, mask) * mask.sum(1).sqrt()),
    "weightedmean": ("weightedmean_tokens", lambda states, mask: _weighted(states, mask * mask.cumsum(dim=1))),
    "lasttoken": ("lasttoken", lambda states, mask: _weighted(states, mask * (mask.cumsum(1) == mask.sum(1, True)))),
}


@dataclass(frozen=True)
class SentenceModel:
    source: Pretrained
    files: dict[str, Any]  # the content of each JSON file, by its path

    @staticmethod
    def of(files: Pretrained, width: int) -> "SentenceModel":
        """A model that has no such files takes the mean over its tokens, whose states have this `width`."""
        source = files.holding(_MODULES)
        present = [name for name in (_MODULES, _SETTINGS, _PROMPTS) if (source.folder() / name).exists()]
        found = {name: json.loads((source.folder() / name).read_bytes()) for name in present}
        if _MODULES not in found:
            pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
            return SentenceModel(source, {_MODULES: _MEAN_POOLING, "1_Pooling/config.json": pooling})
        model = SentenceModel(source, found)
        kinds = [module["type"].rpartition(".")[2] for module in found[_MODULES]]
        dense = ["Dense"] * kinds.count("Dense")
        if kinds not in (["Transformer", "Pooling", *dense], ["Transformer", "Pooling", *dense, "Normalize"]):
            raise Refusal(
                f"{source.name} consists of the modules {', '.join(kinds)}. Task embedding takes a Transformer and "
                "a Pooling, then any Dense layers, and then perhaps Normalize."
            )
        for folder in [*model._folders("Pooling"), *model._folders("Dense")]:
            found[f"{folder}/config.json"] = json.loads(model._file(folder, "config.json").read_bytes())
        return model

    def _folders(self, kind: str) -> list[str]:
        return [module["path"] for module in self.files[_MODULES] if module["type"].endswith(f".{kind}")]

    def _file(self, folder: str, *names: str) -> Path:
        is_inside = Path(folder).name == folder != ".."  # the export writes there too
        if found := is_inside and next(filter(None, (self.source.file(f"{folder}/{name}") for name in names)), None):
            return found
        raise Refusal(f"{self.source.name} lacks {folder}/{names[0]}, which its {_MODULES} needs.")

    def setting(self, name: str) -> Any:
        pooling = self.files[f"{self._folders('Pooling')[0]}/config.json"]
        return (self.files.get(_PROMPTS, {}) | self.files.get(_SETTINGS, {}) | pooling).get(name)

    @property
    def normalises(self) -> bool:
        return bool(self._folders("Normalize"))

    def pool(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        flagged = [mode for mode, (flag, _) in _POOLINGS.items() if self.setting(f"pooling_mode_{flag}")]
        modes = self.setting("pooling_mode") or flagged
        modes, mask = [modes] if isinstance(modes, str) else modes or ["mean"], attention_mask[..., None].float()
        return torch.cat([_POOLINGS[mode][1](states.float(), mask) for mode in modes], dim=1)

    def dense_weights(self) -> list[Path]:
        return [self._file(folder, "model.safetensors", "pytorch_model.bin") for folder in self._folders("Dense")]

    def dense_layers(self, with_weights: bool) -> nn.Sequential:
        """Those that follow the pooling."""
        layers = []
        for folder in self._folders("Dense"):
            config = self.files[f"{folder}/config.json"]
            activation = getattr(nn, config["activation_function"].rpartition(".")[2], None)
            if activation is None or config.get("use_residual"):
                raise Refusal(f"{folder} of {self.source.name} is more than a linear layer and an activation of torch.")
            linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
            layers.append(nn.Sequential(OrderedDict(linear=linear, activation=activation())))
        if with_weights:
            for layer, file in zip(layers, self.dense_weights(), strict=True):
                layer.load_state_dict(load_state_dict(file))
        return nn.Sequential(*layers)

    def save(self, folder: Path, max_length: int, prompts: dict[str, str]) -> None:
        files = dict(self.files)
        files[_SETTINGS] = {"max_seq_length": max_length} | files.get(_SETTINGS, {})
        own = files.get(_PROMPTS, {})
        files[_PROMPTS] = own | {"prompts": (own.get("prompts") or {}) | prompts, "similarity_fn_name": "cosine"}
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2))

    def save_dense_layers(self, layers: nn.Sequential, folder: Path) -> None:
        for name, layer in zip(self._folders("Dense"), layers, strict=True):
            save_file(layer.state_dict(), folder / name / "model.safetensors")
