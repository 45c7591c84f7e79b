"""Turning a `config.json` into a model, exactly or not at all."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from archc.blocks.base import Block
from archc.blocks.heads import Head
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys, read_json
from archc.checkpoints.config.leftovers import dismiss_leftovers
from archc.checkpoints.families import FAMILIES, WRAPPERS
from archc.checkpoints.families.family import Family
from archc.checkpoints.families.parts import prediction_layers
from archc.checkpoints.quantized.configs import read_quantization
from archc.checkpoints.quantized.gptq_configs import with_side_file
from archc.checkpoints.quantized.schemes import Quantization
from archc.checkpoints.tensors.layouts import Names
from archc.checkpoints.tensors.names import COMMON
from archc.checkpoints.tensors.shards import entries
from archc.errors import ArchcError
from archc.grammar.limits import excesses
from archc.options import DTYPES

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"
ASSISTANT = "assistant"  # the folder, inside a checkpoint's, of a second checkpoint that guesses for it
MOST_BYTES = 2**24

# Keys that cannot change the logits of text, in any family.
BOOKKEEPING = """
    _* *_version architectures auto_map transformers.js_config unsloth_* name_or_path tokenizer_class id2label label2id
    finetuning_task problem_type task_specific_params *_token_id *_token_ids *_token_index ignore_index
"""
TRAINING = """
    *dropout *_pdrop initializer_range router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux
    pretraining_tp ep_size gradient_checkpointing tf_legacy_loss
"""
RUNNING = """
    use_cache cache_implementation attn_implementation output_attentions output_hidden_states output_router_logits
    return_dict torchscript use_bfloat16 chunk_size_feed_forward num_logits_to_keep is_decoder tie_encoder_decoder
    use_grouped_mm
"""
GENERATION = """
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams
    num_return_sequences output_scores prefix remove_invalid_values repetition_penalty return_dict_in_generate
    suppress_tokens temperature top_k top_p typical_p
"""
# The same, in a multimodal wrapper.
OTHER_MEDIA = """
    vision_* image_* img_* video_* audio_* mm_* *projector_* process_image_mode merged_hidden_size num_reward_heads
    language_model_only spatial_merge_size projection_hidden_size projection_layer_norm_eps use_unified_vision_chunk
    im_*_token patch_token_len use_im_start_end out_hidden_size
"""
PREDICTION_HEADS = "the multi-token prediction heads"


@dataclass(frozen=True)
class Imported:
    model: Model
    dtype: str
    skipped: list[str]  # the parts that have no bearing on the logits of text
    family: Family
    names: Names  # where its tensors are
    prediction_layers: range  # the numbers that prediction heads take where they are stored as layers
    quantization: Quantization
    notes: list[str]  # what a build should say, such as where archc departs from transformers


def import_config(path: str | Path) -> Imported:
    """The text model that a `config.json` describes. Every key is understood, known to be harmless, or refused."""
    keys = Keys(read_json(Path(path), MOST_BYTES))
    try:
        return _import(keys, Path(path))
    except ArchcError as error:
        raise ArchcError(f"{path}: {error}") from None


def _import(outer: Keys, path: Path) -> Imported:
    name, family, text = _identify(outer)
    text.defaults = family.defaults
    if family.undeclared_head and path.name == CONFIG:
        with suppress(ArchcError):  # a config may come without its weights
            text.defaults = family.defaults | {"num_mtp_layers": int("mtp.fc.weight" in entries(path.parent))}
    model = replace(family.build(text), label=name.removesuffix("_text"), tied=_tied(family, outer, text, path.parent))
    names = COMMON | family.names | family.sized_names(text)

    dtype, quantization = "float32", Quantization()
    beside = path.name == CONFIG
    for keys in (outer, text):
        dtype = keys.choice(("dtype", "torch_dtype"), {**{name: name for name in DTYPES}, None: dtype})
        for section in map(keys.section, ("quantization_config", "compression_config")):
            if beside and section.values.get("quant_method") == "gptq" and (side := path.parent / GPTQ_CONFIG).exists():
                with_side_file(section, Keys(read_json(side, MOST_BYTES), f"{GPTQ_CONFIG}: "))
            read_quantization(section, quantization)
        _dismiss_general(keys)
    if beside:
        _read_beside(path.parent, outer, quantization)
    heads = prediction_layers(text)
    text.ignore("mtp_*", "use_mtp", "*_for_mtp_*")
    outer.ignore("mtp_config")
    skipped = [f"the {medium} tower" for medium in ("vision", "audio") if f"{medium}_config" in outer]
    if model.prediction_head and any(_problems(model.prediction_head)):
        model = replace(model, prediction_head=None)
    skipped += [PREDICTION_HEADS] * bool(heads and not model.prediction_head)

    dismiss_leftovers(outer, text)
    if unread := list(outer.unread()):
        which = ", ".join(f"`{key}`" for key in unread[:20])
        raise ArchcError(f"archc does not implement {which} for `{name}`; delete a key only if it cannot change logits")
    if problems := list(dict.fromkeys(_problems(model))):
        raise ArchcError("; ".join(problems[:20]))
    if outer.departures:
        outer.note(f"archc follows {', '.join(f'`{key}`' for key in outer.departures)}, which transformers ignores")
    if beside and family.assistant and (config := path.parent / ASSISTANT / CONFIG).exists():
        try:
            model = _with_assistant(model, family.assistant, config, outer.notes)
        except ArchcError as error:
            skipped.append(f"the assistant, since {error}")
    depth = len(model.layers)
    return Imported(model, dtype, skipped, family, names, range(depth, depth + heads), quantization, list(outer.notes))


def _with_assistant(model: Model, build: Callable[[Keys, Model], Head], config: Path, notes: dict[str, None]) -> Model:
    outer = Keys(read_json(config, MOST_BYTES), f"{ASSISTANT}/{CONFIG}: ")
    model, text = replace(model, prediction_head=build(outer, model)), outer.section("text_config")
    for keys in (outer, text):
        _dismiss_general(keys)
        keys.ignore("dtype", "torch_dtype")
    dismiss_leftovers(outer, text)
    if problems := [*(f"archc does not implement `{key}`" for key in outer.unread()), *_problems(model)]:
        raise ArchcError(problems[0])
    notes |= outer.notes
    return model


def _read_beside(folder: Path, outer: Keys, quantization: Quantization) -> None:
    """Some releases describe their quantisation only in a file of its own."""
    files = {MODELOPT_CONFIG: "modelopt"} | ({} if quantization.schemes else {GPTQ_CONFIG: "gptq"})
    for name, method in files.items():
        if (folder / name).exists():
            keys = Keys({"quant_method": method} | read_json(folder / name, MOST_BYTES), f"{name}: ")
            keys.notes = outer.notes
            read_quantization(keys, quantization)
            if unread := list(keys.unread()):
                raise ArchcError(f"archc does not implement {', '.join(f'`{key}`' for key in unread[:20])}")


def _identify(outer: Keys) -> tuple[str, Family, Keys]:
    """The model's type, its family, and the keys of its text model."""
    name = outer.lookup("model_type")[1]
    if not isinstance(name, str):
        raise outer.error("model_type", "must be given, as a string")
    if name in WRAPPERS and "text_config" in outer:
        text = outer.section("text_config")
        held = {inner: family for inner, family in FAMILIES.items() if name in family.wrappers}
        outer.ignore(*OTHER_MEDIA.split())
        return name, text.choice("model_type", {name: WRAPPERS[name], **held}, name), text
    if name in WRAPPERS and name not in FAMILIES:
        raise outer.error("text_config", "is missing")
    if name not in FAMILIES:
        raise ArchcError(f"unknown model type `{name[:60]}`; archc imports {', '.join(sorted(FAMILIES | WRAPPERS))}")
    return name, FAMILIES[name], outer


def _tied(family: Family, outer: Keys, text: Keys, folder: Path) -> bool:
    key = "tie_word_embeddings"
    inside, outside = text.flag(key), outer.flag(key)
    if family.wrapper_ties and outer is not text and key not in outer and any(folder.glob("model*.safetensors")):
        return not any(name.endswith("lm_head.weight") for name in entries(folder))
    return outside if family.wrapper_has_head and key in outer else inside or outside


def _dismiss_general(keys: Keys) -> None:
    keys.ignore(*(BOOKKEEPING + TRAINING + RUNNING + GENERATION).split())
    keys.expect("is_causal", True)
    keys.expect("pruned_heads", {})
    for key in ("is_encoder_decoder", "add_cross_attention", "cross_attention_hidden_size"):
        keys.expect(key, False, None)


def _problems(block: Block) -> Iterator[str]:
    for option, message in block.problems() or excesses(block):
        yield f"in the imported {block.category} `{block.label or block.keyword}`, `{option}` {message}"
    parts = [*block.options().values(), *(block.blocks() if isinstance(block, Model) else ())]
    for part in parts:
        if isinstance(part, Block):
            yield from _problems(part)
