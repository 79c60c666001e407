"""What the tests of the Responses and Anthropic dialects share."""

import copy
import json

import anthropic
from hypothesis import strategies as st

# It shows everything that it is given, so a test can read in the prompt what a request became.
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
    "{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if opens and enable_thinking is not false %}<think>{% endif %}"
    "{% endif %}"
)
OPTIONS = {"chat_template": TEMPLATE, "tool_parser": "hermes", "reasoning_parser": "qwen3"}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
LAMP = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words, **others):
    return {"type": "text", "text": words, **others}


def anthropic_client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def record_requests(server, monkeypatch):
    """The list gains each prepared chat, with its prompt as `text`."""
    model, prepared = server.llm._model, []
    prepare = model.prepare_chat

    def recording(*arguments, **options):
        prepared.append(prepare(*arguments, **options))
        return prepared[-1]

    monkeypatch.setattr(model, "prepare_chat", recording)
    return prepared


def rescript(server, text):
    """Cheaper than another server, which would index its vocabulary for grammars again."""
    server.backend._scripts = [[*server.llm._model.tokenizer.encode(text), 2]]
    return server


def fail_at(server, step):
    """Fails once, that many steps from now."""
    failing = len(server.backend.steps) + step

    def before_step(number):
        if number == failing:
            raise RuntimeError("scripted fault")

    server.backend.before_step = before_step


def named_events(response):
    assert response.status_code == 200, response.text
    frames = [frame.split("\n") for frame in response.text.split("\n\n") if frame.startswith("event: ")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert "[DONE]" not in response.text
    return events


def mutations(request):
    """The request, with arbitrary JSON or one of its own values at one of its places."""
    places = list(_places(request, ()))
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
    values = st.recursive(
        leaves | st.sampled_from([value for _, value in places]),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id", ""]), inner),
        max_leaves=3,
    )

    def mutated(path, value):
        holder = changed = copy.deepcopy(request)
        for step in path[:-1]:
            holder = holder[step]
        holder[path[-1]] = value
        return json.dumps(changed).replace("Infinity", "1e999")

    return st.builds(mutated, st.sampled_from([path for path, _ in places]), values)


def _places(value, path):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key), inner
        yield from _places(inner, (*path, key))
