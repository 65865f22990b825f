"""`load(into=)` beside `from_pretrained`, on model types from transformers' own registry.

A seeded sample runs. With `ALL_MODEL_TYPES=1` all do, and one that can't be built tiny is skipped.
"""

import contextlib
import copy
import itertools
import os
import random
import warnings

import pytest
from support import need

import mldevices as md

torch, transformers = need("torch"), need("transformers")
auto = need("transformers.models.auto.modeling_auto")
# A type's class is the first that it has among these, so that there are heads and ties.
REGISTRIES = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)
TYPES = sorted({name for registry in REGISTRIES for name in registry})
SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv",
    64: "hidden_size d_model n_embd dim embed_dim intermediate_size moe_intermediate_size d_ff "
    "ffn_dim encoder_ffn_dim decoder_ffn_dim shared_expert_intermediate_size projection_dim",
    128: "vocab_size",
}
MOST_PARAMETERS = 8_000_000


def shrink(config):
    for size, names in SIZES.items():
        for name in names.split():
            with contextlib.suppress(Exception):  # Some are computed from others.
                if type(getattr(config, name)) is int and getattr(config, name) > size:
                    setattr(config, name, size)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif name.endswith("token_id") and type(value) is int:
            setattr(config, name, value % 128)
        elif name.endswith("layer_types") and value and hasattr(config, "num_hidden_layers"):
            setattr(config, name, value[: config.num_hidden_layers])
    return config


def save_tiny(model_type):
    """Return the class, or None if transformers itself can't save and load it at this size."""
    name = next(registry[model_type] for registry in REGISTRIES if model_type in registry)
    try:
        cls = getattr(transformers, name if isinstance(name, str) else name[0])
        config = shrink(cls.config_class())
        with torch.device("meta"):
            if cls(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                return None
        model = cls(config)
        for p in model.parameters():  # Many start as zeros or ones, which would hide a mix-up.
            if p.is_floating_point():
                p.data.normal_()
        model.save_pretrained("saved")
        _, info = cls.from_pretrained("saved", output_loading_info=True)
    except Exception:
        return None
    return None if info["missing_keys"] else cls


def tensors(model):
    found = dict(model.named_parameters(remove_duplicate=False))
    found |= dict(model.named_buffers(remove_duplicate=False))
    for path, module in model.named_modules():
        found |= {f"{path}:{k}": x for k, x in vars(module).items() if torch.is_tensor(x)}
    return found


def ties(model):
    first = {}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: first.setdefault(id(p), name) for name, p in parameters}


def compare(cls):
    ways = [
        (need("accelerate").init_empty_weights, None),
        (need("accelerate").init_empty_weights, torch.float16),
        (contextlib.nullcontext, torch.bfloat16),
        (contextlib.nullcontext, None),
    ]
    for building, dtype in ways:
        expected = cls.from_pretrained("saved", dtype=dtype)
        with building():
            model = cls(cls.config_class.from_pretrained("saved"))
        stays_training = model.training and building is contextlib.nullcontext
        assert md.load("saved", md.cpu_device(dtype=dtype), into=model) is model
        ours, theirs = tensors(model), tensors(expected)
        # from_pretrained leaves some plain attributes with no values, and the model has its own.
        theirs |= {name: ours[name] for name, x in theirs.items() if x.is_meta and ":" in name}
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert ties(model) == ties(expected)
        assert model.training == stays_training
        generation = [getattr(x, "generation_config", None) for x in (model, expected)]
        assert generation[0] == generation[1] and model.config.dtype == expected.config.dtype


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some default configs name a backbone on the hub."""
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", md.DeviceWarning)
        yield


@pytest.mark.parametrize("part", range(8))
def test_a_sample_of_model_types(part):
    order = random.Random(0).sample(TYPES, len(TYPES))[part::8]
    classes = itertools.islice(filter(None, map(save_tiny, order)), 5)
    assert len([compare(cls) for cls in classes]) == 5


@pytest.mark.parametrize("model_type", ["apertus", "recurrent_gemma", "videomae", "vit", "mixtral"])
def test_types_that_rename_their_keys_or_fix_a_dtype(model_type):
    compare(save_tiny(model_type))


if os.environ.get("ALL_MODEL_TYPES"):

    @pytest.mark.parametrize("model_type", TYPES)
    def test_every_model_type(model_type):
        compare(save_tiny(model_type) or pytest.skip("it can't be built tiny"))
