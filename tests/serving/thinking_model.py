"""A chat template with reasoning and tools, and a way to put words in a random model's mouth."""

import json

from tests.serving.harness import QUESTION

TEMPLATE = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- if documents %}{{ documents | tojson }}{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }} {{ message.tool_call_id }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content | trim if message.role == "assistant" else message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call | tojson }}</tool_call>{% endfor %}
{{- "<|im_end|>" }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant {{ opening }}{% endif %}"""
# The keys are not in the alphabet's order, so that sorting them would show.
TRIP = {
    "type": "object",
    "properties": {"to": {"enum": ["oslo", "são paulo"]}, "back": {"type": "boolean"}},
    "required": ["to", "back"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "Go", "parameters": TRIP}},
    {"type": "function", "function": {"name": "wait"}},
]
ARGUMENTS = {"to": "são paulo", "back": True}
CALLS = [("book", ARGUMENTS), ("wait", {})]
CALLING = "".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in CALLS
)
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "A trip.",
        "tool_calls": [
            {"id": "c1", "type": "function", "function": {"name": "book", "arguments": ARGUMENTS}}
        ],
    },
    {"role": "tool", "content": "Booked.", "tool_call_id": "c1"},
]


def serve_thinker(launcher, folder, *flags, ranks=1):
    """Its replies start after their reasoning, unless a request gives another `opening`."""
    defaults = ("--default-chat-template-kwargs", '{"opening": "<think></think>"}')
    return launcher.serve(folder, "--chat-template", TEMPLATE, *defaults, *flags, ranks=ranks)


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


def opening(text):
    return {"chat_template_kwargs": {"opening": text}}


def thinking_of(tokenizer, letter):
    """The model reasons, and would repeat the letter for ever."""
    (token,) = tokenizer.encode(letter, add_special_tokens=False)
    return {**opening("<think>"), "logit_bias": {token: 100}}
