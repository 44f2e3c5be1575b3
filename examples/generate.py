"""A model on two ranks.

python examples/generate.py
torchrun --nproc-per-node 2 examples/generate.py
"""

import os

import graphfence


def show(text: str) -> None:
    # Under torchrun every rank runs this file, and gets the same results.
    if os.environ.get("RANK", "0") == "0":
        print(text, end="", flush=True)


with graphfence.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2) as llm:
    for output in llm.generate(["The capital of France is", "One, two, three,"], max_new_tokens=4):
        show(f"{output.text!r}\n")

    for piece in llm.stream("Name a river.", chat=True, max_new_tokens=12, top_p=0.9, seed=0):
        show(piece)

    messages = [{"role": "user", "content": "Is Paris in France? Answer in JSON."}]
    schema = {"properties": {"answer": {"type": "boolean"}}, "required": ["answer"]}
    schema |= {"type": "object", "additionalProperties": False}
    plain, bound = llm.generate(
        [messages, messages],
        max_new_tokens=12,
        settings=[{"stop": [".", "\n"], "logprobs": 0}, {"json_schema": schema}],
    )
    show(f"\n{plain.text!r}, with log-probability {sum(plain.logprobs):.1f}\n{bound.text}")

    show(f"\nlogits: {list(llm.logits('The capital of France is').shape)}\n")
