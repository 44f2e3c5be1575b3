"""Each format, as its own library writes it, gives that library's logits at 1 and 3 ranks."""

import re

import pytest
import torch
from checkpoints import against_transformers, logits_of, prompt_of, relative_error
from on_rank import serve
from quantizers import RECORDED, write_block_fp8, write_compressed, write_mxfp4
from rank_pool import on_ranks
from safetensors.torch import load_file

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.runtime.build import load_decoder
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.scheduling.request import Request, Sampling

PROMPT = prompt_of(19)
FP8, INT8, INT4 = {"type": "float", "num_bits": 8}, {"num_bits": 8}, {"num_bits": 4}
ROWS, ZEROS = {"strategy": "channel"}, {"symmetric": False}
# The weights' arguments, the library's name for the layout, and our code.
COMPRESSED = {
    "fp8 by tensor": (FP8 | {"strategy": "tensor"}, "float-quantized", "fp8"),
    "fp8 by row": (FP8 | ROWS, "float-quantized", "fp8"),
    "fp8 by group": (FP8 | {"group_size": 32}, "naive-quantized", "fp8"),
    "fp8 in ragged blocks": (
        FP8 | {"strategy": "block", "block_structure": [48, 80]},
        "float-quantized",
        "fp8",
    ),
    "int8 by row": (INT8 | ROWS, "int-quantized", "int8"),
    "int8 by tensor with a zero": (INT8 | ZEROS | {"strategy": "tensor"}, "int-quantized", "int8"),
    "packed int8 with zeros": (INT8 | ZEROS | {"group_size": 64}, "pack-quantized", "int8"),
    "int4": (INT4 | {"group_size": 128}, "pack-quantized", "int4"),
    "int4 with zeros": (INT4 | ZEROS | {"group_size": 32}, "pack-quantized", "int4"),
    "int4 by row with zeros": (INT4 | ZEROS | ROWS, "pack-quantized", "int4"),
    "int4 by tensor with a zero": (INT4 | ZEROS | {"strategy": "tensor"}, "pack-quantized", "int4"),
    "int4 in bytes": (INT4 | ZEROS | {"group_size": 32}, "int-quantized", "int8"),
}


def assert_gives(folder, expected, **options):
    checkpoint = open_checkpoint(str(folder), **options)
    calls = [[Request(tuple(PROMPT), 0, Sampling(), keeps_logits=True)]]
    for [[found]] in (serve(checkpoint, calls), *on_ranks(serve, checkpoint, calls, ranks=3)):
        assert relative_error(found, expected) < 1e-4


def codes_of(folder, **options):
    """The format that each matrix has in memory."""
    run = resolve_options("eager", "cpu")
    decoder = load_decoder(find_weights(open_checkpoint(str(folder), **options)), run, alone(run))
    matrices = [(name, each) for name, each in decoder.named_modules() if isinstance(each, Linear)]
    found = {name: each.format.code for name, each in matrices if each.format}
    return {re.sub(r"\.(attention|mlp)\.", ".", name): code for name, code in found.items()}


def in_each_layer(layers=2, **codes):
    return {f"layers.{i}.{name}": code for i in range(layers) for name, code in codes.items()}


def projections(code, layers=2):
    return in_each_layer(layers, qkv=code, out=code, gate_up=code, down=code)


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(case, tmp_path):
    weights, format, code = COMPRESSED[case]
    peer = write_compressed(tmp_path, [{"weights": weights}], format=format)
    assert_gives(tmp_path, logits_of(peer, PROMPT))
    assert codes_of(tmp_path) == projections(code)


def test_targets_and_the_ignore_list_choose_each_module_s_format(tmp_path, caplog):
    groups = [
        {"weights": INT8 | ROWS, "targets": ["model.layers.1.mlp.down_proj"]},
        {"weights": FP8 | ROWS, "targets": ["re:.*down_proj"]},
        {"weights": INT4 | ZEROS | ROWS},
    ]
    peer = write_compressed(tmp_path, groups, ["re:.*o_proj", "model.layers.0.self_attn.k_proj"])
    assert_gives(tmp_path, logits_of(peer, PROMPT))
    assert "differ in format, and are dequantized: in 1 places" in caplog.text
    assert "no use" not in caplog.text
    downs = {"layers.0.down": "fp8", "layers.1.down": "int8"}
    others = {"layers.1.qkv": "int4", "head": "int4"}
    assert codes_of(tmp_path) == in_each_layer(gate_up="int4") | downs | others


def test_activations_stay_wide_and_a_note_says_so(tmp_path, caplog):
    group = {"weights": FP8 | ROWS}
    peer = write_compressed(tmp_path / "a16", [group])
    write_compressed(tmp_path / "a8", [group | {"input_activations": FP8 | {"strategy": "tensor"}}])
    open_checkpoint(str(tmp_path / "a16"))
    assert "asks for" not in caplog.text
    assert_gives(tmp_path / "a8", logits_of(peer, PROMPT))
    assert "have fixed scales: they keep the precision of --dtype" in caplog.text
    assert "no use" not in caplog.text


@pytest.mark.parametrize(("block", "scales"), [((128, 128), "float"), ((32, 64), "ue8m0")])
def test_block_fp8(block, scales, tmp_path):
    peer = write_block_fp8(tmp_path, block, scales, num_key_value_heads=8)
    assert_gives(tmp_path, logits_of(peer, PROMPT), activations="full")
    assert codes_of(tmp_path) == projections("fp8")


ATTENTION = {"qkv": "int4", "out": "int4"}
EXPERTS = {"experts.gate_up": "int4", "experts.down": "int4"}
RECORDED_CODES = {
    **dict.fromkeys(["gptq4-desc-act", "awq", "compressed-g-idx"], projections("int4", 1)),
    **dict.fromkeys(["auto-round-gptq", "auto-round-awq"], projections("int4", 1)),
    "gptq8-v2": projections("int8", 1),
    "gptq-dynamic": in_each_layer(1, qkv="int4", gate_up="int4", down="int8"),
    "gptq4-experts": in_each_layer(1, **ATTENTION, **EXPERTS),
}


@pytest.mark.parametrize("name", RECORDED_CODES)
def test_what_other_libraries_have_written(name, caplog):
    assert_gives(RECORDED / name, load_file(RECORDED / name / "logits.safetensors")["logits"])
    assert codes_of(RECORDED / name) == RECORDED_CODES[name]
    assert not caplog.text


def test_mxfp4_experts(tmp_path):
    assert_gives(tmp_path, logits_of(write_mxfp4(tmp_path), PROMPT))
    assert codes_of(tmp_path) == in_each_layer(**dict.fromkeys(EXPERTS, "fp4"))


def test_experts_in_block_fp8(tmp_path):
    sizes = {"moe_intermediate_size": 96, "mlp_only_layers": []}
    peer = write_block_fp8(tmp_path, (32, 32), family="qwen3_moe", **sizes)
    assert_gives(tmp_path, logits_of(peer, PROMPT), activations="full")
    assert codes_of(tmp_path) == in_each_layer(**dict.fromkeys(ATTENTION | EXPERTS, "fp8"))


def test_fused_tensors_whose_rows_are_reordered(tmp_path):
    groups = [{"weights": INT4 | ZEROS | {"group_size": 32}}]
    factors = {"short_factor": [1.0, 1.5, 2.0] * 2, "long_factor": [3.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75, **factors}
    peer = write_compressed(tmp_path, groups, family="phi3", rope_parameters=rope)
    assert_gives(tmp_path, logits_of(peer, PROMPT))
    assert codes_of(tmp_path) == projections("int4")


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_compressed(
            folder, [{"weights": FP8 | ROWS, "input_activations": FP8}]
        ),
        lambda folder: write_block_fp8(folder, (32, 32)),
        write_mxfp4,
    ],
)
def test_parity_has_transformers_widen_the_weights(write, tmp_path):
    write(tmp_path)
    outcome = against_transformers(tmp_path)
    assert outcome.runs and all(run.agrees for run in outcome.runs), outcome


def test_parity_says_where_transformers_is_no_reference():
    outcome = against_transformers(RECORDED / "awq")
    assert not outcome.runs and "transformers runs awq only with" in outcome.notes[0]


def test_an_adapter_is_merged_into_the_values_and_the_rest_stays_narrow(tmp_path, caplog):
    from peft import LoraConfig, get_peft_model

    base = write_block_fp8(tmp_path / "base", (32, 32))
    torch.manual_seed(0)
    peer = get_peft_model(base, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    peer.save_pretrained(adapter := tmp_path / "lora")
    assert_gives(tmp_path / "base", logits_of(peer, PROMPT), adapter=adapter, activations="full")
    assert "the adapter changes 2 quantized matrices, which are dequantized" in caplog.text
    kept = in_each_layer(qkv="fp8", gate_up="fp8", down="fp8")
    assert codes_of(tmp_path / "base", adapter=adapter) == kept
