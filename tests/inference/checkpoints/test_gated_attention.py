"""The queries and gates of gated attention alternate within one quantized tensor."""

from checkpoints import logits_of
from inference.checkpoints.test_quantized import PROMPT, assert_gives, codes_of
from quantizers import write_block_fp8


def test_a_block_of_fp8_may_hold_both_queries_and_gates(tmp_path):
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    peer = write_block_fp8(tmp_path, (32, 64), family="qwen3_5_text", **layers)
    peer.config.use_cache = False
    assert_gives(tmp_path, logits_of(peer, PROMPT), activations="full")
    codes = codes_of(tmp_path)
    assert codes["layers.0.qkv"] == codes["layers.0.gate"] == "fp8"
