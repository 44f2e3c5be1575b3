"""A model for the tests of agents' protocols: it reasons, calls tools, and has a token a byte."""

from dataclasses import replace

from chat_models import byte_tokenizer

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.served import served_model

NAME = "lab/tiny"
TEMPLATE = """
{% if tools %}<|tools|>{{ tools | tojson }} Write calls in <tool_call>.<|end|>{% endif %}
{% for m in messages %}<|turn|>{{ m.role }}{{ ":" + m.tool_call_id if m.tool_call_id }}|
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{% for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}",
 "arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant|
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}
""".replace("\n", "")
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The next tide.", "parameters": PORT}


def agent_model(template=TEMPLATE):
    tokenizer = byte_tokenizer(template)
    generation = {"eos_token_id": tokenizer.pretrained.eos_token_id}
    checkpoint = replace(open_checkpoint("random:micro"), generation=generation)
    return served_model(checkpoint, tokenizer, NAME)


def call(name, arguments):
    """A call as the model writes it."""
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def called(name, **arguments):
    """A call as transformers' `apply_chat_template` takes it."""
    return {"function": {"name": name, "arguments": arguments}}


class Stage:
    """A scripted server, with the means to set its next answer and to read its last prompt."""

    def __init__(self, server, model):
        self.url, self.engine, self.openai = server.url, server.engine, server.client
        self._tokenizer = model.tokenizer

    def say(self, text, ending="</s>"):
        """With the `ending` "" the model stalls after the text, and with an exception it fails."""
        tail = self._tokenizer.encode(ending) if isinstance(ending, str) else [ending]
        self.engine.script = [*self._tokenizer.encode(text), *tail]

    def count(self, text):
        return len(self._tokenizer.encode(text))

    @property
    def request(self):
        return self.engine.seen[-1].request

    @property
    def prompt(self):
        return self._tokenizer.decode(self.request.prompt, True)

    def rendered(self, messages, functions=(), **options):
        """What transformers makes of a conversation."""
        tools = [{"type": "function", "function": each} for each in functions]
        return self._tokenizer.pretrained.apply_chat_template(
            messages, tools=tools, tokenize=False, **{"add_generation_prompt": True, **options}
        )
