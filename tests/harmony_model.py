"""A tiny checkpoint that speaks the harmony format: a token a byte, and the marks."""

from checkpoints import write_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

MARKS = [f"<|{name}|>" for name in "return constrain channel start end message call pad".split()]  # noqa: SIM905
# It has the habits of gpt-oss's: it reads one system message and one call a turn, names a result
# after the last call, and fails on a function with no description.
TEMPLATE = """
<|start|>system<|message|>Effort: {{ reasoning_effort | default("medium") }}<|end|>
{% if messages[0].role in ("system", "developer") %}
<|start|>developer<|message|>{{ messages[0].content }}<|end|>{% endif %}
{% for tool in tools or [] %}{{ tool.function.name + ":" + tool.function.description }};{% endfor %}
{% set last = namespace() %}
{% for m in messages %}
{% if m.role == "user" %}<|start|>user<|message|>{{ m.content }}<|end|>
{% elif m.role == "tool" %}<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>
{% elif m.tool_calls %}
{% if m.content and m.thinking %}{{ raise_exception("not both") }}{% endif %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{% endif %}
{% set last.name = m.tool_calls[0].function.name %}
<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>
{{ m.tool_calls[0].function.arguments | tojson }}<|call|>
{% elif m.role == "assistant" %}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}
""".replace("\n", "")

THINK = "<|channel|>analysis<|message|>Hm, 東京.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def write_harmony_model(folder, template=TEMPLATE):
    """Returns the tokenizer. The checkpoint names no end token."""
    write_checkpoint(folder, "llama", vocab_size=256 + len(MARKS))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(MARKS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|return|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
