"""Templates written here, rendered by tokenmill and by transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill import InvalidInputError
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.folder import read_tokenizer_config
from tokenmill.checkpoint.tokenizer.added_tokens import named_tokens
from tokenmill.text.messages import normalize
from tokenmill.text.templates.chat_template import ChatTemplate

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"


def calls(body, content="{{ m.content }}"):
    loop = "{% for c in m.tool_calls %}{{ c.function.name }}(" + body + "){% endfor %}"
    return each("<{{ m.role }}>" + content + loop)


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


TURN = "{{ '<' + m.role + '>' + m.content + eos_token }}"
PLAIN = each(TURN)
TRIMMING = each("<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}")
THINKING = each("<{{ m.role }}>{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}.")
PARTS_ONLY = each("<{{ m.role }}>{% for p in m.content if p.type == 'text' %}[{{ p.text }}]{% endfor %}")
TEXT_OR_PARTS = each("<{{ m.role }}>{{ m.content if m.content is string else m.content | join('+', 'text') }}.")
FIRST_PART_ONLY = each("<{{ m.role }}>{{ m.content[0].text }}")
RAISES_ON_LATER = each(refuse_if("m.role == 'system' and not loop.first") + TURN)
DROPS_LATER = each(
    "{% if m.role in ['user', 'assistant'] or loop.first and m.role == 'system' %}" + TURN + "{% endif %}"
)
HOISTS = "{{ messages | selectattr('role', 'eq', 'system') | join('+', 'content') }}" + each(
    "{% if m.role in ['user', 'assistant'] %}" + TURN + "{% endif %}"
)
NO_SYSTEM = each(refuse_if("m.role != loop.cycle('user', 'assistant')") + TURN)
KNOWS_DEVELOPER = each("{% if m.role == 'developer' %}!{% endif %}" + TURN)
STRICT_TOOLS = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    + refuse_if("m.role != loop.cycle('user', 'assistant')")
    + "{% endfor %}"
    + calls(refuse_if("c.id | length != 9") + "{{ c.id }}", "{{ m.tool_call_id }}{{ m.content }}")
)
ITEMS = calls("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}")
TOJSON = calls("{{ c.function.arguments | tojson }}")
CONCATENATES = calls("{{ '' + c.function.arguments }}")
PRINTS = calls("{{ c.function.arguments }}")
EITHER = calls("{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}")
DUMP = "{{ messages | tojson }}"


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def chat(script):
    """The script "s:Rule u:Hi" is a system turn and a user turn."""
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    return [turn(roles[word[0]], word[2:]) for word in script.split()]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments, call_id="call_1", **others):
    function = {"name": "f", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}], **others}


HI = chat("u:Hi")
CHAT = chat("s:Rule u:Café<&> a:Oui u:{{1}}")
SCHEMA = {
    "type": "object",
    "properties": {
        "z": {"anyOf": [{"const": None}, {"type": ["integer", "null"]}]},
        "a": {"properties": {"b": {"properties": {"c": {"properties": {"d": True}}}}}},
    },
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def template(source):
    return ChatTemplate(Config("test", {"chat_template": source}), TOKENS)


def ours(source, messages, /, **variables):
    return template(source).render(normalize(messages), variables)


def bare(source, messages):
    return ours(source, messages, add_generation_prompt=False, eos_token="")


def small_tokenizer():
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))


def theirs(source, messages, **variables):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(tokenizer_object=small_tokenizer(), chat_template=source, **TOKENS)
    variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
    return reference.apply_chat_template(messages, tokenize=False, **variables)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }}{{ messages | tojson(true) }}{{ messages | tojson(false, 2, [',', ':'], true) }}",
        "{{ messages | tojson(indent='\t', separators=(';', '='), sort_keys=true, ensure_ascii=true) }}",
        "  {% for m in messages %}\n\t{{ m.role }} \n  {%+ if true +%}\n x {#- n #}\n{% endif -%} \n{% endfor %}\n\n",
        "a\r\n{% if true %}\r\nb\r\n{% endif %}\r\n",
        each("{% if loop.first %}{% continue %}{% elif loop.last %}{% break %}{% endif %}{{ m.content }}"),
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% set n = namespace(x=0) %}"
        + each(" {%- generation -%} {% set n.x = loop.index %}{{ varargs }} {% endgeneration %}\n{{ n.x }}"),
        "{{ dict(a=1) }}{{ dict.fromkeys('ab', 0) }}{{ namespace({'a': 1}, self=2).self }}{{ range(2) | list }}",
        "{{ strftime_now(format='%%') }}{{ bos_token }}{{ pad_token is defined }}{{ tools }}{{ documents }}",
        "{{ continue_final_message is defined }}{{ chat_template is defined }}{{ add_generation_prompt }}",
    ],
)
def test_the_language_is_that_of_transformers(source):
    assert ours(source, CHAT) == theirs(source, CHAT)


@pytest.mark.parametrize(
    "variables",
    [
        {"tools": TOOLS},
        {"documents": [{"title": "t", "text": "x"}], "flag": None},
        {"bos_token": "mine", "flag": {"a": [1.5]}, "add_generation_prompt": False},
    ],
)
def test_variables_arrive_as_sent(variables):
    source = "{{ bos_token }}{{ tools | tojson }}{{ documents }}{{ flag }}" + PLAIN
    assert ours(source, CHAT, **variables) == theirs(source, CHAT, **variables)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages[0].update(role='x') }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._x = 1 %}",
        "{% include 'other' %}",
    ],
)
def test_templates_stay_in_the_sandbox(source):
    with pytest.raises(InvalidInputError, match="refused by the chat template"):
        ours(source, HI)


def test_named_templates():
    named = {"default": "plain", "tool_use": "{{ tools | length }} tools", "rag": "cited", "broken": "{% if %}"}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    for variables in ({}, {"tools": TOOLS}, {"chat_template": "rag"}, {"chat_template": "default", "tools": TOOLS}):
        assert ours(listed, HI, **variables) == ours(named, HI, **variables) == theirs(listed, HI, **variables)
    assert ours(listed, HI, tools=[]) == "plain"


OTHER = {"content": "<b>", "lstrip": False, "normalized": False, "rstrip": False, "single_word": False}
SHOW_TOKENS = "{{ [bos_token, eos_token, pad_token, image_token, boi, add_bos_token, additional_special_tokens] }}"


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": "config"}, {"chat_template.json": '{"chat_template": "processor"}'}),
        ({"chat_template": "config"}, {"chat_template.jinja": "a\r\n{{ 'b\r\n' }}\r\n"}),
        ({"chat_template": [{"name": "tool_use", "template": "config"}]}, {"chat_template.jinja": "file"}),
        ({}, {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"}),
        ({"bos_token": {"__type": "AddedToken", **OTHER}, "pad_token": None, "add_bos_token": True}, {}),
        ({"image_token": "<i>", "extra_special_tokens": {"boi": "<boi>"}}, {}),
        ({"additional_special_tokens": ["<x>"]}, {}),
        ({}, {"special_tokens_map.json": json.dumps({"bos_token": OTHER, "pad_token": "<p>"})}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map.json": '{"bos_token": "<b>", "pad_token": "<p>"}'}),
    ],
)
def test_files_have_the_precedence_of_transformers(tmp_path, config, files):
    from transformers import PreTrainedTokenizerFast

    small_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": SHOW_TOKENS} | TOKENS | config))
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    read, reference = read_tokenizer_config(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        tokens = {name: token.content for name, token in named_tokens(read).items()}
        prompt = ChatTemplate(read, tokens).render(HI, {"tools": tools})
        assert prompt == reference.apply_chat_template(HI, tools=tools, tokenize=False)


def test_the_processors_template_is_the_last_resort_and_a_bom_is_dropped(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "\ufeffold"}))
    assert ChatTemplate(read_tokenizer_config(tmp_path), {}).render(HI, {}) == "old"
    (tmp_path / "chat_template.jinja").write_bytes("\ufeff  {% if true %}\r\nnew\r\n{% endif %}\r\n".encode())
    assert ChatTemplate(read_tokenizer_config(tmp_path), {}).render(HI, {}) == "new\n"


@pytest.mark.parametrize("source", [PLAIN, TRIMMING])
@pytest.mark.parametrize("text", ["One", " One \n", "", " ", "Hi", "s", "</s>"])
def test_continuing_content(source, text):
    messages = [*HI, turn("assistant", text)]
    assert ours(source, messages, continue_final_message=True) == theirs(source, messages, continue_final_message=True)


@pytest.mark.parametrize(
    ("source", "last", "key"),
    [
        (TEXT_OR_PARTS, turn("assistant", parts("a", "b ")), True),
        (THINKING, turn("assistant", "", reasoning_content="Hm, "), "reasoning_content"),
        (THINKING, turn("assistant", "", reasoning="Hm"), "reasoning"),
        (THINKING, turn("assistant", "So", reasoning="Hm"), "content"),
    ],
)
def test_continuing_parts_and_other_fields(source, last, key):
    messages = [*HI, last]
    assert ours(source, messages, continue_final_message=key) == theirs(source, messages, continue_final_message=key)


@pytest.mark.parametrize(
    ("variables", "field"),
    [
        ({"messages": []}, "chat_template_kwargs.messages"),
        ({"truncation": True}, "chat_template_kwargs.truncation"),
        ({"chat_template": "{{ 1 }}"}, "chat_template_kwargs.chat_template"),
        ({"hook": print}, "chat_template_kwargs"),
        ({"deep": json.loads("[" * 200 + "]" * 200)}, "chat_template_kwargs"),
        ({"add_generation_prompt": "no"}, "add_generation_prompt"),
        ({"continue_final_message": 1}, "continue_final_message"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"continue_final_message": "reasoning"}, "continue_final_message"),
        ({"continue_final_message": "name"}, "continue_final_message"),
        ({"tools": {}}, "tools"),
        ({"tools": [{}, "f"]}, "tools[1]"),
        ({"documents": ["x"]}, "documents[0]"),
    ],
)
def test_bad_variables_are_refused_by_name(variables, field):
    with pytest.raises(InvalidInputError) as caught:
        ours(PLAIN, [turn("user", "Hi", name="unprinted")], **variables)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (PLAIN, chat("s:A s:B u:Q u:Q a:R s:C u:Q")),
        (PLAIN, [turn("narrator", "Once"), *HI]),
        (HOISTS, chat("s:A u:Q a:R s:B u:Q")),
        (KNOWS_DEVELOPER, chat("d:A s:B u:Q a:R d:C u:Q")),
        (TEXT_OR_PARTS, [turn("system", parts("a", "b")), turn("user", parts("c", "d")), turn("assistant", "e")]),
        (PARTS_ONLY, [turn("user", parts("a", "b"))]),
        (THINKING, [*HI, turn("assistant", "So", reasoning="Hm"), *HI]),
        (calls("{{ c.function.arguments }}", "{{ m.content is defined }}"), [*HI, call("{}", content=None)]),
        (STRICT_TOOLS, [*HI, call({}, "abcdefghi"), turn("tool", "1", tool_call_id="abcdefghi")]),
        (TOJSON, [*HI, call({"z": None, "a": "é<"}), call('{"k":')]),
        (EITHER, [*HI, call('{"k":')]),
    ],
)
def test_what_a_template_can_render_is_left_alone(source, messages):
    assert ours(source, messages) == theirs(source, messages)


@pytest.mark.parametrize(
    ("sources", "script", "expected"),
    [
        ([PLAIN], "d:A u:Q a:R d:B u:Q", "<system>A<user>Q<assistant>R<system>B<user>Q"),
        ([RAISES_ON_LATER, DROPS_LATER], "d:A u:Q a:R d:B u:Q", "<system>A<user>Q<assistant>R<user>B\n\nQ"),
        ([RAISES_ON_LATER, DROPS_LATER], "s:A d:B s:C u:Q s:D", "<system>A\n\nB\n\nC<user>Q\n\nD"),
        ([HOISTS], "d:A u:Q a:R d:B u:Q", "A<user>Q<assistant>R<user>B\n\nQ"),
        ([NO_SYSTEM], "s:A d:B u:Q a:R d:C", "<user>A\n\nB\n\nQ<assistant>R<user>C"),
        ([NO_SYSTEM], "u:Q d:A u:P a:R s:B a:S", "<user>Q\n\nA\n\nP<assistant>R<user>B<assistant>S"),
        ([NO_SYSTEM], "s:A a:R u:Q", "<user>A<assistant>R<user>Q"),
    ],
)
def test_instructions_survive_in_place(sources, script, expected):
    assert [bare(source, chat(script)) for source in sources] == [expected] * len(sources)


def test_a_template_that_needs_a_variable_or_tools_is_not_misjudged():
    assert ours("{{ '' + greeting }}" + PLAIN, CHAT, greeting="") == theirs(PLAIN, CHAT)
    needs_tools = "{% for tool in tools %}{% endfor %}" + NO_SYSTEM
    assert ours(needs_tools, chat("s:A u:Q"), tools=TOOLS) == "<user>A\n\nQ</s><assistant>"


def test_strict_templates_get_short_ids_and_no_user_turn_after_a_result():
    results = [turn("tool", "1", tool_call_id="call_1"), *chat("d:Rule a:So")]
    prompt = bare(STRICT_TOOLS, [*HI, call({}), *results])
    short = prompt.partition("(")[2][:9]
    assert prompt == f"<user>Hi<assistant>f({short})<tool>{short}1\n\nRule<assistant>So"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, "<system>a<user>b\nc<assistant>"),
        (TRIMMING, "<system>a<user>b\nc<assistant>"),
        (PARTS_ONLY, "<system>[a]<user>[b][c]<assistant>[]"),
        (FIRST_PART_ONLY, "<system>a<user>b\nc<assistant>"),
    ],
)
def test_content_takes_the_form_that_the_template_reads(source, expected):
    assert bare(source, [turn("developer", "a"), turn("user", parts("b", "c")), turn("assistant", None)]) == expected


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": []}])
def test_a_call_needs_no_content(content):
    messages = [*HI, call("", **content)]
    only_if_null = each("{% if m.content is none %}{{ m.tool_calls[0].function | tojson }}{% endif %}")
    assert bare(PLAIN, messages) == "<user>Hi<assistant>"
    assert bare(TOJSON, messages) == "<user>Hi<assistant>f({})"
    assert bare(only_if_null, messages) == '{"name": "f", "arguments": {}}'


@pytest.mark.parametrize(
    ("source", "whole", "empty", "broken"),
    [
        (ITEMS, "k=é<", "", 'arguments={"k":'),
        (TOJSON, '{"k": "é<"}', "{}", r'"{\"k\":"'),
        *((source, '{"k": "é<"}', "{}", '{"k":') for source in (CONCATENATES, PRINTS, EITHER)),
    ],
)
def test_arguments_as_text_object_or_broken(source, whole, empty, broken):
    def rendered(arguments):
        return bare(source, [*HI, call(arguments)]).removeprefix("<user>Hi<assistant>f(").removesuffix(")")

    assert rendered('{"k":"\\u00e9<"}') == rendered({"k": "é<"}) == whole
    assert rendered("") == rendered(None) == rendered(" null") == empty
    assert rendered('{"k":') == broken
    for odd in ("[1]", [1], 1, '{"k":' * 500 + "1" + "}" * 500, "[" * 100_000, '{"k":' + "1" * 5000 + "}"):
        assert str(odd)[-3:] in rendered(odd)


def test_half_a_surrogate_pair_is_replaced():
    prompt = ours("{{ x }}" + ITEMS, [turn("user", "cut \ud83e"), call('{"k":"\\ud83e"}')], x="\udd14")
    assert prompt == "\ufffd<user>cut \ufffd<assistant>f(k=\ufffd)<assistant>"


def test_threads_share_a_template_and_nothing_given_is_changed():
    shared, messages = template(CONCATENATES), normalize([*chat("d:A u:Q"), call({"k": 1}), *chat("a:So")])
    before = json.dumps(messages)
    with ThreadPoolExecutor(4) as pool:
        prompts = set(pool.map(shared.render, [messages] * 200, [{"continue_final_message": True}] * 200))
    assert prompts == {'<system>A<user>Q<assistant>f({"k": 1})<assistant>So'}
    assert json.dumps(messages) == before


def test_a_long_run_of_instructions_is_merged():
    assert bare(NO_SYSTEM, chat("d:A " * 20_000)) == "<user>" + "\n\n".join("A" * 20_000)


WORDS = st.sampled_from(["text", "refusal", "function", "custom", "content", "role", "{}", '{"k":', "\ud83e", "", "x"])
KEYS = WORDS | st.sampled_from(["type", "name", "arguments", "input", "id"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
ROLES = st.sampled_from(["system", "developer", "user", "assistant", "tool", "function", "other"])
SOUND = st.builds(turn, ROLES, WORDS | st.builds(parts, WORDS)) | st.builds(call, JSON, role=ROLES)
FIELDS = st.sampled_from(["role", "content", "tool_calls", "function_call", "tool_call_id", "refusal", "reasoning"])
MESSAGES = st.lists(SOUND | st.builds(dict.__or__, SOUND, st.dictionaries(FIELDS, JSON, max_size=1)), max_size=5)
NAMES = st.sampled_from(["tools", "documents", "continue_final_message", "add_generation_prompt", "chat_template"])
VARIABLES = st.just({}) | st.fixed_dictionaries({"continue_final_message": st.just(True) | WORDS})
TEMPLATES = [template(source) for source in (PLAIN, PARTS_ONLY, NO_SYSTEM, STRICT_TOOLS, ITEMS, CONCATENATES, DUMP)]


@settings(max_examples=400)
@given(MESSAGES | MESSAGES.filter(len) | JSON, VARIABLES | st.dictionaries(NAMES | WORDS, JSON, max_size=2))
def test_any_json_gives_text_or_an_input_error(messages, variables):
    for chat_template in TEMPLATES:
        try:
            outcome = chat_template.render(normalize(messages), variables)
        except InvalidInputError as error:
            outcome = str(error)
        assert outcome.encode(errors="replace").decode() == outcome
