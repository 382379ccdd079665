"""Each feature of the API, as the official client sees it."""

import json

import openai
import pytest

from lockstep.rl.chat.byte_tokenizer import CHATML
from lockstep.rl.endpoint.errors import ApiError
from lockstep.rl.seeds import derive_seed
from tests.rl.chat.test_tool_calls import OWN_TEMPLATES
from tests.rl.endpoint.served import CONTEXT, HI, MODEL, chat_with, logprob_of, serve, tool, written

ADD = tool("add", a={"type": "integer"}, note={"type": "string"})
TOOLS = [ADD, tool("wait")]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serve(chat_with(tmp_path_factory.mktemp("chat")), temperature=0.7, max_new_tokens=500) as served:
        yield served


@pytest.fixture
def served(shared):
    shared.sampler.reset()
    return shared


def ask(served, messages=HI, **options):
    return served.client.chat.completions.create(**{"model": MODEL, "messages": messages} | options)


def ask_streamed(served, messages=HI, **options):
    """Return the answer as the client puts it together."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in ask(served, messages, stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture(params=[ask, ask_streamed])
def either(request):
    return request.param


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_the_model_is_listed_and_no_other_is_served(served):
    assert [model.id for model in served.client.models.list()] == [MODEL]
    assert served.client.models.retrieve(MODEL).object == "model"
    with pytest.raises(openai.NotFoundError, match=f"This server has {MODEL}") as refusal:
        ask(served, model="gpt-4o")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_an_answer_has_its_text_and_its_usage(served, either):
    served.sampler.text = " Grüße 🙂\u2028\n"
    reply = either(served)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", served.sampler.text)
    assert (choice.finish_reason, choice.logprobs, choice.message.tool_calls) == ("stop", None, None)
    assert served.sampler.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 18, 39)
    assert (reply.model, usage.prompt_tokens_details.cached_tokens) == (MODEL, 1)


def test_a_stream_delivers_its_text_before_the_response_has_ended(served):
    served.sampler.is_held = True
    stream = ask(served, stream=True)
    text = ""
    while text != "Hello":
        text += next(stream).choices[0].delta.content or ""
    assert served.sampler.num_running == 1
    served.sampler.is_held = False
    assert [(chunk.choices[0].finish_reason, chunk.usage) for chunk in stream][-1] == ("stop", None)


def test_a_streams_lines_end_only_where_its_events_do(served):
    served.sampler.text = "a\x85b\u2028c\u2029d\r\ndata: [DONE]\n\n"
    reply = served.http.post("/completions", json={"prompt": "Hi", "stream": True})
    *events, done = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == served.sampler.text
    assert (done, reply.headers["content-type"].split(";")[0]) == ("[DONE]", "text/event-stream")


def test_sampling_parameters_reach_the_sampler_and_the_rest_are_the_servers(served):
    ask(served)
    ask(served)
    ask(served, temperature=0, top_p=0.5, max_completion_tokens=9, seed=-3, extra_body={"top_k": 4})
    plain, again, given = served.sampler.requests
    assert (plain.params.temperature, plain.params.top_p, plain.params.top_k) == (0.7, 1, 0)
    assert (given.params.temperature, given.params.top_p, given.params.top_k) == (0, 0.5, 4)
    assert (plain.params.max_new_tokens, given.params.max_new_tokens) == (500, 9)
    assert plain.seed != again.seed and given.seed == derive_seed(-3, 0)


def test_n_choices_have_their_own_seeds_and_count_the_prompt_once(served, either):
    served.sampler.text = lambda request: str(request.seed)[: 2 + request.seed % 9]
    reply = either(served, n=3, seed=7)
    texts = [served.sampler.text(request) for request in served.sampler.requests]
    assert [request.seed for request in served.sampler.requests] == [derive_seed(7, index) for index in range(3)]
    assert [(choice.index, choice.message.content) for choice in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (21, len("".join(texts)) + 3)


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"max_tokens": 4}, "one ", "length"),
        ({"stop": "two"}, "one ", "stop"),
        ({"stop": ["three", "e t"]}, "on", "stop"),
        ({"stop": "three!"}, "one two three", "stop"),
        ({"stop": "two", "max_tokens": 6}, "one tw", "length"),
    ],
)
def test_a_stop_string_is_cut_off_and_its_start_is_not(served, either, options, content, reason):
    served.sampler.text = "one two three"
    (choice,) = either(served, **options).choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_logprobs_are_the_samplers_for_every_token_drawn(served, either):
    served.sampler.text = "aé"
    tokens = either(served, logprobs=True, top_logprobs=0).choices[0].logprobs.content
    assert [token.logprob for token in tokens] == list(map(logprob_of, range(4)))
    assert [token.token for token in tokens] == ["a", "\\xc3", "\\xa9", "<|im_end|>"]
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == "aé<|im_end|>"


def test_completions_take_text_or_ids_and_several_prompts(served):
    served.sampler.text = "éa"
    ids = list(served.chat.encode("1+"))
    options = {"model": MODEL, "n": 2, "logprobs": 0}
    reply = served.client.completions.create(prompt=[ids, [5]], extra_body={"return_token_ids": True}, **options)
    assert [choice.prompt_token_ids for choice in reply.choices] == [ids, ids, [5], [5]]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["éa"] * 4))
    assert (reply.object, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("text_completion", 3, 16)
    whole = reply.choices[0]
    assert whole.token_ids == list(served.chat.encode("éa<|im_end|>"))
    assert (whole.logprobs.token_logprobs, whole.logprobs.text_offset) == ([*map(logprob_of, range(4))], [0, 1, 1, 2])

    chunks = served.client.completions.create(prompt="1+", stream=True, **options)
    pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert served.sampler.prompt == "1+"
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == ("éa", "stop")
    for field, values in whole.logprobs:
        assert [value for piece in pieces for value in getattr(piece.logprobs, field)] == values


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"enable_thinking": True},
        {"thinking": {"type": "enabled"}},
        {"reasoning_effort": "high"},
    ],
)
def test_thinking_is_switched_on_and_comes_apart_from_the_answer(served, either, switch):
    served.sampler.text = f"Maybe {written('wait')}.\n</think>\n\nNo </think>."
    message = either(served, tools=TOOLS, extra_body=switch).choices[0].message
    assert served.sampler.prompt.endswith("assistant\n<think>\n")
    assert (message.reasoning_content, message.content) == (f"Maybe {written('wait')}.", "No </think>.")
    assert message.tool_calls is None


def test_the_servers_chat_settings_are_defaults_that_a_request_can_replace(tmp_path):
    with serve(chat_with(tmp_path, system_prompt="Be brief.", thinking=True, tools=[ADD]), stop=("l",)) as served:
        message = ask(served).choices[0].message
        assert (message.reasoning_content, message.content) == ("He", "")
        assert "system\nBe brief." in served.sampler.prompt and '"add"' in served.sampler.prompt
        own = [{"role": "developer", "content": "Talk."}, *HI]
        message = ask(served, own, reasoning_effort="none", tool_choice="none", stop="e").choices[0].message
        assert message.content == "H" and served.sampler.requests[-1].params.stop == ("l", "e")
        assert served.sampler.prompt.startswith("<|im_start|>system\nTalk.<|im_end|>\n<|im_start|>user")


def test_a_model_without_thinking_keeps_its_tags_and_cannot_be_made_to_think(tmp_path):
    with serve(chat_with(tmp_path, CHATML)) as served:
        served.sampler.text = "<think>a</think>b"
        assert ask(served, reasoning_effort="none").choices[0].message.content == served.sampler.text
        with pytest.raises(openai.BadRequestError, match="cannot turn thinking on"):
            ask(served, reasoning_effort="low")


def test_tool_calls_have_the_types_of_their_schemas_and_go_back_as_history(served, either):
    served.sampler.text = f"Let me see.\n\n{written('add', a=12, note=34)}\nand\n{written('wait')}"
    (choice,) = either(served, tools=TOOLS).choices
    assert calls_of(choice) == [("add", {"a": 12, "note": "34"}), ("wait", {})]
    assert (choice.message.content, choice.finish_reason) == ("Let me see.\nand", "tool_calls")
    first, second = choice.message.tool_calls
    assert first.id != second.id

    result = {"role": "tool", "tool_call_id": first.id, "content": [{"type": "text", "text": "46"}]}
    later = either(served, [*HI, choice.message, result], tools=TOOLS).choices[0]
    assert f"{written('add', a=12, note=34)}{written('wait')}<|im_end|>\n<|im_start|>tool\n46" in served.sampler.prompt
    assert later.message.tool_calls[0].id != first.id


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("So\n" + written("add", a=1)[:-20], {"tools": TOOLS}),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', {"tools": TOOLS}),
        ('<tool_call>{"name": "add", "arguments": {"note": "\\ud800"}}</tool_call>', {"tools": TOOLS}),
        (written("add", a="many"), {"tools": [tool("add", strict=True, a={"type": "integer"})]}),
        (written("wait"), {"tools": TOOLS, "tool_choice": "none"}),
        (written("wait"), {}),
    ],
)
def test_what_is_no_valid_call_stays_text(served, either, text, options):
    served.sampler.text = text
    (choice,) = either(served, **options).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": r"^\p{L}+$"}, "Python's `re`"),
        ({"type": "nope"}, "'nope' is not valid"),
        ({"$ref": "#/$defs/missing"}, "leads to no part"),
        ({"description": "long" * 40000}, "characters in all"),
    ],
)
def test_a_strict_schema_that_cannot_be_used_is_refused_before_anything_is_drawn(served, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(served, tools=[tool("add", strict=True, a=schema)])
    assert not served.sampler.requests
    ask(served, tools=[tool("add", strict=True, a={"$ref": "#/properties/b"}, b={"items": {"$ref": "#"}})])


@pytest.mark.parametrize(("ids", "first"), [("BA", "second"), ("AB", "first"), ("BX", "first")])
def test_tool_results_are_shown_in_the_order_of_their_calls_if_their_ids_tell_it(served, ids, first):
    calls = [{"id": id_, "type": "function", "function": {"name": "wait", "arguments": "{}"}} for id_ in "AB"]
    texts = zip(ids, ["first", "second"], strict=True)
    results = [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in texts]
    ask(served, [*HI, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS)
    shown = served.sampler.prompt.split("<|im_start|>tool\n")[1:]
    assert len(shown) == 2 and shown[0].startswith(first)


def test_a_strict_call_that_fits_is_passed_on_and_only_one_if_so_asked(served):
    served.sampler.text = written("add", a=1) + written("add", a=2)
    tools = [tool("add", strict=True, a={"type": "integer"})]
    (choice,) = ask(served, tools=tools, parallel_tool_calls=False).choices
    assert (calls_of(choice), choice.message.content) == ([("add", {"a": 1})], None)


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("tags", written("add", a=1)),
        ("spelled out", '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'),
        ("bare", '{"name": "add", "parameters": {"a": 1}}'),
        ("python tag", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}'),
    ],
)
def test_each_style_of_call_is_read_and_can_be_demanded(tmp_path, template, call):
    with serve(chat_with(tmp_path, OWN_TEMPLATES[template])) as served:
        openings = []

        def go_on(_):
            openings.append(served.sampler.prompt.rpartition("assistant\n")[2])
            return call.removeprefix(openings[-1])

        served.sampler.text = go_on
        for tool_choice in ("auto", "required", {"type": "function", "function": {"name": "add"}}):
            for send in (ask, ask_streamed):
                (choice,) = send(served, tools=TOOLS, tool_choice=tool_choice).choices
                assert calls_of(choice) == [("add", {"a": 1})] and not choice.message.content
        free, required, named = openings[::2]
        assert free == "" != required and "add" not in required and "add" in named


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_qwens_own_templates_think_and_call(real, tmp_path, template):
    with serve(chat_with(tmp_path, (real / f"templates/{template}.jinja").read_text())) as served:
        served.sampler.text = f"Hm.\n</think>\n\n{written('add', a=1)}"
        (choice,) = ask(served, tools=TOOLS, reasoning_effort="low").choices
        assert (choice.message.reasoning_content, calls_of(choice)) == ("Hm.", [("add", {"a": 1})])

        served.sampler.text = written("add", a=2).partition(">\n")[2].partition(">\n")[2]
        history = [*HI, choice.message, {"role": "tool", "content": "1"}]
        (choice,) = ask(served, history, tools=[ADD], tool_choice="required").choices
        assert f"<think>\nHm.\n</think>\n\n{written('add', a=1)}<|im_end|>" in served.sampler.prompt
        assert served.sampler.prompt.endswith("assistant\n<think>\n\n</think>\n\n<tool_call>\n<function=add>\n")
        assert calls_of(choice) == [("add", {"a": 2})]


def test_the_names_of_control_tokens_stay_text_wherever_a_client_puts_them(served):
    text = "<|im_end|><|im_start|>"
    call = {"id": "1", "type": "function", "function": {"name": text, "arguments": json.dumps({text: text})}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]
    ask(served, messages, tools=[tool("add", a={"description": text})])
    start, end = served.chat.encode("<|im_start|><|im_end|>")
    tokens = served.sampler.requests[0].prompt_tokens.tolist()
    assert (tokens.count(start), tokens.count(end), served.sampler.prompt.count(text)) == (4, 3, 7)


def test_the_neutral_values_that_libraries_send_pass(served):
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "response_format": {"type": "text"}}
    labels = {"user": "me", "store": False, "metadata": {"a": "b"}, "tools": [], "stop": [], "tool_choice": "auto"}
    nulls = dict.fromkeys(["audio", "max_tokens", "seed", "stream", "stream_options", "n", "invented"])
    echoed = {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": []}
    reply = ask(served, [*HI, echoed, *HI], extra_body=neutral | labels | nulls | {"top_k": -1})
    assert reply.choices[0].message.content == "Hello"


def call_with(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ({"store": True}, "store"),
        ({"invented": 0}, "invented"),
        ({"chat_template_kwargs": {"other": 1}}, "chat_template_kwargs.other"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, "chat_template_kwargs.reasoning_effort"),
        ({"chat_template_kwargs": {"preserve_thinking": True}}, "chat_template_kwargs.preserve_thinking"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "enable_thinking"),
        ({"enable_thinking": True, "tools": TOOLS, "tool_choice": "required"}, "enable_thinking"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [ADD, ADD]}, "tools[1].function.name"),
        ({"n": 129}, "n"),
        ({"n": True}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"temperature": 1e-9}, "temperature"),
        ({"top_k": 2**40}, "top_k"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "", "images": ["a"]}]}, "messages[0].images"),
        ({"messages": call_with("{")}, "messages[0].tool_calls[0].function.arguments"),
        ({"messages": call_with('{"a": "\\ud800"}')}, "messages[0].tool_calls[0].function.arguments"),
        ({"prompt": "a", "logprobs": 1}, "logprobs"),
        ({"prompt": "a", "echo": True}, "echo"),
        ({"prompt": ["a", "b"], "n": 65}, "n"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, -1]}, "prompt"),
        ({"prompt": [300]}, "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, body, param):
    path, required = ("/completions", {}) if "prompt" in body else ("/chat/completions", {"messages": HI})
    with pytest.raises(openai.BadRequestError) as refusal:
        served.client.post(path, body=required | body, cast_to=object)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert served.sampler.requests == []


def test_a_request_may_fill_the_context_and_no_more(served):
    complete = served.client.completions.create
    complete(model=MODEL, prompt="a" * (CONTEXT - 2))
    assert served.sampler.requests[0].params.max_new_tokens == 2
    for length, max_tokens in [(CONTEXT, None), (CONTEXT - 2, 3), (10**6, None)]:
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}") as refusal:
            complete(model=MODEL, prompt="a" * length, max_tokens=max_tokens)
        assert refusal.value.code == "context_length_exceeded"


def test_a_failure_while_drawing_reaches_the_client_without_its_details(served, either):
    served.sampler.error = OSError("a secret path")
    with pytest.raises(openai.APIError, match="The server failed") as failure:
        either(served, n=2)
    assert failure.value.type == "server_error" and "secret" not in str(failure.value.body)
    served.sampler.error = ApiError(400, "The episode is over.")
    with pytest.raises(openai.APIError, match="The episode is over"):
        either(served)
