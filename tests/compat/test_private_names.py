"""Each private name of another library does what samestep takes it to do, and is used in one place only."""

import ast
import copy
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samestep.compat import of_torch, of_transformers
from samestep.compat.attributes import replaced
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel.sharded import device_mesh
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.rendezvous import join
from support import tiny
from support.families import config_of
from support.ranks import on_ranks

ROOT = Path(__file__).parents[2]
SOURCE = [path for folder in ("configs", "data", "launch", "trainer") for path in (ROOT / folder).rglob("*.py")]
#: Of Python, of named tuples, and of datasets, whose tables have no other identity.
ALLOWED = {"_exit", "_current_frames", "_replace", "_fields", "_asdict", "_fingerprint"}


def test_no_other_module_uses_a_private_name_or_a_mock():
    nodes = [node for path in SOURCE for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes}
    used |= {part for node in nodes if isinstance(node, ast.ImportFrom) for part in node.module.split(".")}
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"))
    used |= {each.value for call in calls for each in call.args[1:2] if isinstance(each, ast.Constant)}
    assert {name for name in used - own - ALLOWED if re.fullmatch(r"_[a-zA-Z]\w*|unittest", name)} == set()


def test_each_name_is_tested_here():
    text, found = Path(__file__).read_text(), []
    for path in (ROOT / "src/samestep/compat").glob("of_*.py"):
        for node in ast.parse(path.read_text()).body:
            targets = (name for each in getattr(node, "targets", ()) for name in ast.walk(each))
            names = [node.name] if hasattr(node, "name") else [name.id for name in targets if hasattr(name, "id")]
            found += [f"{path.stem}.{name}" for name in names if not name.startswith("_")]
    assert len(found) > 40
    assert [name for name in found if not re.search(rf"{name}\b", text)] == []


def test_an_attribute_is_replaced_for_a_while():
    class Child(nn.Linear):
        pass

    with replaced(Child, "extra_repr", 1), replaced(layer := Child(1, 1), "in_features", 2):
        assert (Child.extra_repr, layer.in_features) == (1, 2)
    assert ("extra_repr" in vars(Child), layer.in_features) == (False, 1)


def test_trees_and_fake_tensors(caplog):
    leaves, layout = of_torch.tree_flatten(tree := {"a": [1, (2.0,)]})
    assert (leaves, of_torch.tree_unflatten(leaves, layout)) == (of_torch.tree_leaves(tree), tree)
    assert isinstance(layout, of_torch.TreeSpec)
    assert (of_torch.tree_map(str, [1]), of_torch.tree_map_only(int, str, [1, 2.0])) == (["1"], ["1", 2.0])

    class Seeing(of_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            leaves.append(func)
            return func(*args, **kwargs or {})

    with of_torch.FakeTensorMode(), Seeing():
        assert of_torch.is_fake(torch.ones(2**40).sin())
    assert torch.ops.aten.sin.default in leaves
    assert of_torch.fake_tensor_log is inspect.getmodule(of_torch.FakeTensorMode).log


def test_the_arguments_of_generation():
    model, seen = transformers.AutoModelForCausalLM.from_config(config_of("causal_lm", "llama")), {}
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.tensor([[0, 1, 1], [1, 1, 1]])

    def decode(model, input_ids, logits_processor, stopping_criteria, generation_config, **given):
        seen.update(given)

    model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=1, custom_generate=decode)
    assert isinstance(seen[of_transformers.cache_argument(model)], transformers.DynamicCache)
    after = of_transformers.after_a_token(model, model(**model.prepare_inputs_for_generation(ids, **seen)), seen)
    assert after["attention_mask"].tolist() == [[0, 1, 1, 1], [1, 1, 1, 1]]


def test_layers_and_their_parameters():
    assert isinstance(nn.SyncBatchNorm(1), of_torch.BatchNorm)
    assert isinstance(nn.ConvTranspose2d(1, 1, 1), of_torch.Convolution)
    assert of_torch.AnyBatchNorm(2)(torch.randn(3, 2, 1, 1, 1, 2)).mean().abs() < 1e-6
    of_torch.set_parameters(layer := nn.Linear(1, 1), of_torch.parameters_of(layer) | {"bias": None})
    of_torch.change_tensors(layer, torch.Tensor.double)
    assert (layer.bias, layer.weight.dtype) == (None, torch.float64)
    callers = []
    layer.forward = lambda: callers.extend(of_torch.module_called_in(each.frame) for each in inspect.stack(0))
    layer()
    assert list(filter(None, callers)) == [layer]


def test_tensors():
    values = torch.ones(2)
    assert of_torch.base_of(values[:1]) is values is of_torch.base_of(values)
    before = of_torch.version_of(values)
    of_torch.foreach_zero([values])
    assert of_torch.version_of(values) > before
    of_torch.foreach_lerp([values], [torch.ones(2)], 0.5)
    of_torch.foreach_mul([values], 12), of_torch.foreach_div([values], 2)
    of_torch.foreach_copy([other := torch.empty(2)], [values])
    assert other.tolist() == [3, 3]


def test_modes_and_autograd():
    seen = []

    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Seeing():
        torch.distributions.Gamma(1.0, 1.0).sample(), torch.distributions.Dirichlet(torch.ones(2)).sample()
        with of_torch.DisableTorchFunction():
            torch.arange(2)
    assert (set(of_torch.SAMPLERS) <= set(seen), torch.arange in seen) == (True, False)

    leaf = torch.ones((), requires_grad=True)
    (loss := 2 * leaf).register_hook(lambda _: of_torch.after_backward(lambda: seen.append(leaf.grad.item())))
    loss.backward()
    torch.func.grad(lambda x: seen.append(of_torch.is_transformed()) or x)(leaf)
    assert (*seen[-2:], of_torch.is_transformed()) == (2.0, True, False)


def test_a_checkpoint_that_has_failed_takes_no_later_tensors():
    leaf = torch.ones((), requires_grad=True)
    with pytest.raises(ZeroDivisionError) as kept, of_torch.ending_checkpoints():
        torch.utils.checkpoint.checkpoint(lambda x: x.sin() + 1 / 0, leaf, use_reentrant=False)
    (leaf * leaf).backward()
    assert (leaf.grad.item(), kept.tb is not None) == (2, True)


def test_fused_adamw_divides_the_gradients():
    (weight := nn.Parameter(torch.zeros(1))).grad = torch.ones(1)
    of_torch.divide_gradients(optimizer := torch.optim.AdamW([weight], fused=True), torch.tensor(4.0))
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].item() == pytest.approx(0.1 / 4)


def test_the_compiler():
    graphs = []
    of_torch.keep_out_of_graphs(torch.randint_like)
    with of_torch.with_graphs(1):
        compiled = torch.compile(lambda x: torch.randint_like(x + 1, 2), backend=lambda g, _: graphs.append(g) or g)
        compiled(torch.ones(1)), compiled(torch.ones(1, 1))
    assert [len(each.graph.find_nodes(op="call_function", target=torch.randint_like)) for each in graphs] == [0]


def test_what_differs_between_versions():
    from torch.nn.attention.varlen import varlen_attn

    assert (
        of_torch.without_buffer_sync().keys()
        <= inspect.signature(nn.parallel.DistributedDataParallel).parameters.keys()
    )
    assert of_torch.varlen_takes_groups() == ("enable_gqa" in varlen_attn.__doc__)
    limits = re.search(r"(?s)Grouped Query Attention.*?Constraints", nn.functional.scaled_dot_product_attention.__doc__)
    assert of_torch.efficient_attention_takes_groups() == ("efficient" in limits[0].lower())


def test_ddp_sends_no_parameter_that_is_hidden_from_it():
    def weights(place):
        join(place, "cpu")
        layer = nn.Linear(1, 1)
        for parameter in layer.parameters():
            nn.init.constant_(parameter, place.rank)
        layer.bias.requires_grad_(False)
        of_torch.hide_from_ddp(layer, ["bias"])
        nn.parallel.DistributedDataParallel(layer)
        return layer.weight.item(), layer.bias.item()

    assert on_ranks(2, weights) == [(0, 0), (0, 1)]


def test_fsdp():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(3, 2)
    (plain := copy.deepcopy(model))(x).sum().backward()
    with device_mesh(Mesh(), Plan()) as grid:
        for unit in (units := [*model, model]):
            fully_shard(unit, mesh=grid, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        before = of_torch.collectives_entered(dist.group.WORLD)
        dist.barrier()
        assert of_torch.collectives_entered(dist.group.WORLD) == before + 1
        with torch.no_grad():
            assert model(x).dtype == torch.bfloat16
        for unit in units:
            unit.reshard()
        of_torch.set_fsdp_policy(units, MixedPrecisionPolicy())
        for unit in units:
            unit._get_fsdp_state()._mp_policy = MixedPrecisionPolicy()
        (failing := x.clone().requires_grad_()).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(failing).sum().backward()
        of_torch.reset_fsdp(model, units)
        model.zero_grad()
        model(x).sum().backward()
        for own, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(own.grad.full_tensor(), expected.grad)


def model_of(task, family, auto=transformers.AutoModel, **changes):
    (config := config_of(task, family)).update(changes)
    return auto.from_config(config)


def test_text_models():
    model, calls = model_of("causal_lm", "llama", transformers.AutoModelForCausalLM, tie_word_embeddings=True), []
    assert of_transformers.attention_of(model) == "sdpa"
    transformers.AttentionInterface.register("seen", lambda _, query, *a, **k: (calls.append(1) or query, None))
    of_transformers.set_attention(model, "seen")
    model(torch.ones(1, 2, dtype=torch.int64))
    assert len(calls) == 2
    assert of_transformers.models_of(transformers.AutoModelForCausalLM)[type(model.config)] is type(model)
    assert of_transformers.tied_weights(model) == ["lm_head.weight"]
    assert of_transformers.layers_in_fp32(model_of("seq2seq", "t5")) == {"wo"}
    assert of_transformers.SOURCE in model.config.to_dict()
    assert all(hasattr(type(tiny.tokenizer()), name) for name in of_transformers.TOKENIZING)
    model._use_kernels = True
    of_transformers.drop_hub_kernels(model)
    assert model.use_kernels is False

    settings = transformers.GenerationConfig.from_model_config(model.config)
    before = settings.to_dict()
    of_transformers.mark_as_edited(settings)
    assert {(key, before[key]) for key, value in settings.to_dict().items() if value != before[key]} == {
        ("_from_model_config", True)
    }


@pytest.mark.parametrize(("family", "way"), [("mixtral", None), ("mixtral", "eager"), ("jetmoe", None)])
def test_experts(family, way):
    model = transformers.AutoModel.from_config(config_of("causal_lm", family), experts_implementation=way)
    with torch.profiler.profile() as profile:
        model(torch.ones(8, 200, dtype=torch.int64))
    is_grouped = any("grouped_mm" in event.name for event in profile.events())
    layers = [module for module in model.modules() if type(module).__name__.endswith("Experts")]
    assert (
        {of_transformers.groups_its_products(layer) for layer in layers}
        == {is_grouped}
        == {family == "mixtral" and not way}
    )
    assert set(map(of_transformers.routes_tokens, layers)) == {family == "mixtral"}


def test_saving():
    from safetensors.torch import load_file

    of_transformers.save_all_weights(model := model_of("seq2seq", "marian", transformers.AutoModelForSeq2SeqLM))
    model.save_pretrained("saved")
    assert "model.encoder.embed_positions.weight" in load_file("saved/model.safetensors")


def test_a_model_that_was_loaded_in_4_bits():
    pytest.importorskip("bitsandbytes")
    from samestep.trainer.models import nf4

    nf4.library()
    model_of("causal_lm", "llama").save_pretrained("saved")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModel.from_pretrained("saved", quantization_config=settings, device_map={"": "cpu"})
    of_transformers.forget_quantisation(model)
    assert "quantization_config" not in model.config.to_dict()


def test_speech_models():
    model = model_of("ctc", "hubert", mask_time_prob=1.0, mask_time_length=2, mask_time_min_masks=0).train()
    model.feature_extractor.requires_grad_(False)
    clip = torch.randn(1, 4000)
    assert model.feature_extractor(clip).requires_grad
    of_transformers.stop_input_gradients(model.feature_extractor)
    assert not model.feature_extractor(torch.randn(1, 4000)).requires_grad
    frames = model(clip)[0].shape[1]
    assert of_transformers.frame_counter(model)(torch.tensor([4000])) == frames
    assert callable(getattr(inspect.getmodule(model), of_transformers.SPAN_MASKING))
    with of_transformers.masking_only(model, torch.arange(frames)[None] < 6):
        masked = model._mask_hidden_states(torch.zeros(1, frames, 32)).any(dim=2)[0]
    assert (masked[:6].any(), masked[6:].any()) == (True, False)


def test_layerdrop_under_fsdp():
    from transformers.integrations.fsdp import is_fsdp_managed_module

    with device_mesh(Mesh(), Plan()) as grid:
        stack = fully_shard(nn.Linear(1, 1), mesh=grid)
        assert is_fsdp_managed_module(stack)
        of_transformers.allow_layerdrop(stack)
        assert not is_fsdp_managed_module(stack)


def test_a_graph_that_fails_to_compile_may_run_as_it_is():
    def failing(*_):
        raise ValueError("no compiler")

    with of_torch.eager_on_failure(True):
        assert torch.compile(lambda x: x + 1, backend=failing)(torch.ones(())) == 2
    with of_torch.eager_on_failure(False), pytest.raises(Exception, match="no compiler"):
        torch.compile(lambda x: x + 2, backend=failing)(torch.ones(()))


def test_a_graph_made_for_a_square_serves_other_shapes():
    graphs = []
    compiled = torch.compile(lambda x: x * 5, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with of_torch.with_independent_sizes():
        for shape in (3, 3), (3, 4):
            assert compiled(torch.ones(shape)).shape == shape
    assert len(graphs) == 1


def test_inputs_that_two_graphs_take_keep_to_the_first():
    graphs, used = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: used.append(graphs.index(graph)) or graph(*inputs)

    of_torch.keep_order_of_graphs()
    compiled = torch.compile(lambda x: x * 3, backend=backend)
    for size in 2, 3, 2:
        compiled(torch.ones(size))
    assert used == [0, 1, 0]


def test_peft_does_without_bitsandbytes(monkeypatch):
    import peft

    from samestep.compat import of_peft

    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    with of_peft.without_importing_bitsandbytes():
        peft.get_peft_model(nn.Sequential(nn.Linear(3, 3)), peft.LoraConfig(r=2, target_modules=["0"]))
    assert "bitsandbytes" not in sys.modules


def test_peft():
    import peft

    from samestep.compat import of_peft

    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(2, 3)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
    plain, adapted = copy.deepcopy(model[0]), peft.get_peft_model(model, config)
    ((down, up, scale),) = of_peft.factors_of(model).values()
    torch.testing.assert_close(model[0](x), plain(x) + scale * x @ down.T @ up.T)
    of_peft.set_dropout(model[0], 1.0)
    torch.testing.assert_close(adapted.train().base_model.model[0](x), plain(x))
    assert [(name, part.weight.requires_grad) for name, part in of_peft.trained_copies(model).items()] == [("1", True)]


def test_an_adapter_under_autocast_gives_pefts_output_without_a_copy_of_its_input():
    import peft

    from samestep.compat import of_peft

    model, x = nn.Sequential(nn.Linear(3, 3)), torch.randn(2, 3, dtype=torch.bfloat16)
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    seen = []
    model[0].lora_A["default"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
        of_peft.avoid_copies(model)
        assert torch.equal(model(x), expected)
    assert seen == [torch.float32, torch.bfloat16]


def test_a_node_that_joins_an_elastic_torchrun_finds_an_address_of_rank_0(monkeypatch):
    from torch.distributed.elastic.rendezvous import RendezvousStoreInfo
    from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

    for name, value in {"TORCHELASTIC_RUN_ID": "job", "MASTER_ADDR": "first", "MASTER_PORT": "7"}.items():
        monkeypatch.setenv(name, value)
    of_torch.admit_later_nodes(store := dist.HashStore())
    handler = DynamicRendezvousHandler.from_backend("job", store, C10dRendezvousBackend(store, "job"), 1, 2)
    handler._state_holder.state.round = 5
    assert handler._get_store().check(["MASTER_ADDR", "MASTER_PORT"])
    assert RendezvousStoreInfo.build(1, handler._get_store(), None) == RendezvousStoreInfo("first", 7)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_lora_on_routed_tokens_gives_pefts_gradients_without_a_copy_of_the_experts(family):
    import peft

    from samestep.compat import of_peft

    model = transformers.AutoModelForCausalLM.from_config(config_of("causal_lm", family))
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    peft.get_peft_model(
        model, peft.LoraConfig(r=3, target_modules=[], target_parameters=experts, init_lora_weights=False)
    )
    ids, trained = torch.arange(5, 25)[None], [p for p in model.parameters() if p.requires_grad]

    def gradient():
        return torch.cat([each.flatten() for each in torch.autograd.grad(model(ids, labels=ids).loss, trained)])

    expected = gradient()
    of_peft.avoid_copies(model)
    with replaced(of_peft.Experts, "_activate_lora", None):
        assert torch.dist(gradient(), expected) < 1e-5 * expected.norm()


def test_fsdp_holds_whole_numbers_and_exchanges_some_floats_as_they_are():
    layer = nn.Linear(2, 2)
    layer.packed, layer.scales = (nn.Parameter(torch.tensor([it]), requires_grad=False) for it in (257, 1 + 2**-20))
    with device_mesh(Mesh(), Plan()) as grid:
        with of_torch.sharding_whole_numbers():
            fully_shard(layer, mesh=grid, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        of_torch.never_cast([layer], [layer.packed, layer.scales])
        layer.unshard()
        assert (layer.weight.dtype, layer.packed.item(), layer.scales.item()) == (torch.bfloat16, 257, 1 + 2**-20)
