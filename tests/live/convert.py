"""Turns SmolLM2's published weights into the 8-bit GGUF file that llama.cpp and Ollama load.

`make live` runs it as `convert.py WEIGHTS_FOLDER OUTPUT`, in an environment of its own.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy

SIZES = {
    gguf.GGUFWriter.add_block_count: "num_hidden_layers",
    gguf.GGUFWriter.add_context_length: "max_position_embeddings",
    gguf.GGUFWriter.add_embedding_length: "hidden_size",
    gguf.GGUFWriter.add_feed_forward_length: "intermediate_size",
    gguf.GGUFWriter.add_head_count: "num_attention_heads",
    gguf.GGUFWriter.add_head_count_kv: "num_key_value_heads",
    gguf.GGUFWriter.add_layer_norm_rms_eps: "rms_norm_eps",
    gguf.GGUFWriter.add_rope_freq_base: "rope_theta",
}


def write_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    words = {number: word for word, number in tokenizer["model"]["vocab"].items()}
    types = [gguf.TokenType.NORMAL] * len(words)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([words[number] for number in range(len(words))])
    writer.add_token_types(types)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def write_weights(writer, folder, layers, head_size):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, layers)
    kinds = gguf.GGMLQuantizationType
    with gguf.utility.SafetensorsLocal(folder / "model.safetensors") as tensors:
        for name, tensor in tensors.items():
            values = gguf.dequantize(numpy.array(tensor.mmap_bytes()), kinds[tensor.dtype])
            values = values.reshape(tensor.shape)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # Transformers rotates a head's two halves, and llama.cpp its neighbouring rows.
                rows = numpy.arange(len(values)).reshape(-1, 2, head_size // 2)
                values = values[rows.transpose(0, 2, 1).ravel()]
            kind = kinds.F32 if values.ndim == 1 else kinds.Q8_0
            stored_name = names[name.removesuffix(".weight")] + ".weight"
            writer.add_tensor(stored_name, gguf.quantize(values, kind), raw_dtype=kind)


def convert(folder, output):
    shape = json.loads((folder / "config.json").read_bytes())
    head_size = shape["hidden_size"] // shape["num_attention_heads"]
    writer = gguf.GGUFWriter(output, "llama")
    for add, key in SIZES.items():
        add(writer, shape[key])
    writer.add_rope_dimension_count(head_size)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    write_vocabulary(writer, folder)
    write_weights(writer, folder, shape["num_hidden_layers"], head_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
