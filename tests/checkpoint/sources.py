"""Every kind of source, built from Whisper tiny's real weights with the tools that people use.

Each builder fills an empty folder, and returns the path to give whisperjet and the float32 Transformers model that
the source stands for. `BUILDERS` lists them all.
"""

import copy
import functools
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from oracles import openai_state
from transformers import AutoTokenizer, WhisperForConditionalGeneration

TINY = "openai/whisper-tiny"
ADDED_WORDS = ["whisperjet", " Größenwahn"]
ADDED_LANGUAGE = "<|gsw|>"
_original = functools.cache(functools.partial(WhisperForConditionalGeneration.from_pretrained, dtype=torch.float32))


def tiny(repo=TINY):
    return copy.deepcopy(_original(repo))


def copy_files(folder, *names, repo=TINY):
    for name in names:
        shutil.copyfile(hf_hub_download(repo, name), Path(folder, name))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_adapter(folder, base, width=64, **config):
    """The smallest LoRA adapter, for a base of any size."""
    folder.mkdir()
    module = "base_model.model.model.encoder.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(2, width), f"{module}.lora_B.weight": torch.ones(width, 2)}
    torch.save(factors, folder / "adapter_model.bin")
    defaults = {"peft_type": "LORA", "lora_alpha": 2, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(defaults | config))


def _save(model, folder, **options):
    model.save_pretrained(folder, **options)
    copy_files(folder, "tokenizer.json")
    return folder, model.float()


def safetensors(folder):
    return _save(tiny(), folder)


def sharded_float16(folder):
    return _save(tiny().half(), folder, max_shard_size="20MB")


def bfloat16(folder):
    return _save(tiny().bfloat16(), folder)


def pickled(folder):
    """As Transformers 4 saved it: pytorch_model.bin, and the slow tokenizer's files."""
    model = tiny()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    copy_files(folder, "config.json", "vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json")
    return folder, model


def sharded_pickled_bfloat16(folder):
    model = tiny().bfloat16()
    state = model.state_dict()
    shards = {name: f"pytorch_model-0000{1 + ('decoder' in name)}-of-00002.bin" for name in state}
    for shard in set(shards.values()):
        torch.save({name: tensor for name, tensor in state.items() if shards[name] == shard}, folder / shard)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in state.values())}, "weight_map": shards}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    copy_files(folder, "config.json")
    return folder, model.float()


def auto_model(folder):
    """No `model.` prefix, tokenizer or generation config."""
    model = tiny()
    model.model.save_pretrained(folder)
    return folder, model


def trainer_checkpoint(folder):
    """Trainer's layout, with the tokenizer in the folder above."""
    model, checkpoint = tiny(), folder / "checkpoint-500"
    model.save_pretrained(checkpoint)
    torch.save(torch.optim.AdamW(model.parameters()).state_dict(), checkpoint / "optimizer.pt")
    (checkpoint / "trainer_state.json").write_text('{"global_step": 500}')
    copy_files(folder, "tokenizer.json")
    return checkpoint, model


def openai(folder, repo=TINY):
    """openai-whisper's own model checks the names and shapes."""
    from whisper.model import ModelDimensions, Whisper

    model = tiny(repo).half()
    state = openai_state(model)
    dims = ModelDimensions(80, 1500, 384, 6, 4, model.config.vocab_size, 448, 384, 6, 4)
    Whisper(dims).load_state_dict(state)
    torch.save({"dims": vars(dims), "model_state_dict": state}, folder / "tiny.pt")
    return folder / "tiny.pt", model.float()


def openai_english(folder):
    return openai(folder, f"{TINY}.en")


def _resize(folder):
    model, tokenizer = tiny(), AutoTokenizer.from_pretrained(TINY)
    tokenizer.add_tokens([ADDED_LANGUAGE], special_tokens=True)
    tokenizer.add_tokens(ADDED_WORDS)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    tokenizer.save_pretrained(folder)
    return model


def resized(folder):
    """A new language, two new words, and rows of padding that have no token."""
    model = _resize(folder)
    model.save_pretrained(folder)
    return folder, model


def distilled(folder):
    """The first and last decoder layers, as Distil-Whisper starts from, with the teacher's generation config."""
    model = tiny()
    decoder = model.model.decoder
    decoder.layers = torch.nn.ModuleList([decoder.layers[0], decoder.layers[3]])
    model.config.decoder_layers = 2
    _save(model, folder)
    return folder, WhisperForConditionalGeneration.from_pretrained(folder)


def lora(folder, model=None, save_embedding_layers=False, target_modules=("q_proj", "v_proj"), **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=list(target_modules), **options)
    adapted = get_peft_model(model or tiny(), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.002 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder, adapted.merge_and_unload()


def rslora_with_patterns(folder):
    patterns = {"rank_pattern": {"fc1": 2}, "alpha_pattern": {r"layers\.1\.self_attn\.k_proj": 32}}
    return lora(folder, target_modules=["k_proj", "fc1", "conv2"], use_rslora=True, bias="all", **patterns)


def dora(folder):
    return lora(folder, target_modules=["q_proj", "out_proj", "fc2", "conv1"], use_dora=True)


def lora_with_saved_modules(folder):
    return lora(folder, modules_to_save=["proj_out", "conv1"])


def lora_with_saved_embedding(folder):
    return lora(folder, modules_to_save=["embed_tokens"])


def lora_resized(folder):
    return lora(folder, _resize(folder), save_embedding_layers=True)


BUILDERS = [
    safetensors,
    sharded_float16,
    bfloat16,
    pickled,
    sharded_pickled_bfloat16,
    auto_model,
    trainer_checkpoint,
    openai,
    openai_english,
    resized,
    distilled,
    lora,
    rslora_with_patterns,
    dora,
    lora_with_saved_modules,
    lora_with_saved_embedding,
    lora_resized,
]


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
