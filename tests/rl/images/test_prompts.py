"""From messages with images to tokens, also through the endpoint."""

import shutil

import openai
import pytest
from transformers import Qwen2VLImageProcessor

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.data.demonstrations import read_demonstrations
from lockstep.rl.data.examples import ExampleSet
from lockstep.rl.data.prompts import PromptSet
from lockstep.rl.data.rows import read_rows
from lockstep.rl.data.tables import as_sources
from lockstep.rl.endpoint import gate, images
from lockstep.rl.endpoint.limits import Limits
from lockstep.rl.errors import UserError
from lockstep.rl.samples import with_pad_tokens
from lockstep.rl.task.supervised import to_data
from lockstep.rl.vision.layout import find_spans
from tests.rl.endpoint.served import MODEL, serve, wait_until
from tests.rl.images.support import MARKUP, data_url, noise, part, text, url_part, user

SIZES = [(64, 64), (200, 90), (10, 10), (700, 500)]
MAX_PIXELS = 256 * 256


@pytest.fixture(scope="module")
def chat(models):
    return ChatFormat(models("vision"), max_image_pixels=MAX_PIXELS)


@pytest.fixture(scope="module")
def server(chat):
    with serve(chat) as server:
        yield server


def rows_of(records):
    return read_rows(*as_sources(records, "data"))


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen3_5_think", "qwen3_6"])
def test_the_tokens_are_those_of_qwens_template_and_processor(models, real, tmp_path, template):
    folder = shutil.copytree(models("vision"), tmp_path / "model")
    shutil.copy(real / f"templates/{template}.jinja", folder / "chat_template.jinja")
    chat = ChatFormat(folder, max_image_pixels=MAX_PIXELS)
    first, *others = pictures = [noise(seed, *size) for seed, size in enumerate(SIZES)]
    messages = [
        user(text(" Look: "), part(first), text("\n")),
        {"role": "assistant", "content": "And?"},
        {"role": "tool", "content": [*map(part, others), text(" Done. ")]},
    ]
    rendered = chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert chat.render(messages) == rendered and "<tool_response>" in rendered

    size = {"shortest_edge": 64 * 64, "longest_edge": MAX_PIXELS}
    grids = Qwen2VLImageProcessor.from_pretrained(folder)(pictures, size=size)["image_grid_thw"]
    pads = ["<|image_pad|>" * int(grid.prod() // 4) for grid in grids]
    tokens, placed = chat.encode_with_images(messages)
    assert with_pad_tokens(tokens, placed) == chat.codec.encode(rendered.replace("<|image_pad|>", "{}").format(*pads))
    assert chat.decode_context(tokens) == rendered


def test_the_names_of_image_tokens_in_a_users_text_stay_text(chat):
    spelled = [text(f"{MARKUP} <|image"), text("_pad|>")]
    (row,) = rows_of([{"prompt": [user(*spelled, part(noise()), *spelled)]}])
    tokens, (image,) = chat.encode_with_images(row.prompt)
    assert chat.decode_context(tokens).count("<|image_pad|>") == 5
    assert [tokens.count(token) for token in (*chat.codec.encode(MARKUP), image.token)] == [1, 0, 1, 4]


def test_prompts_that_differ_only_in_pixels_have_other_tokens(chat):
    first, again, other = (chat.encode_with_images([user(part(noise(seed)))])[0] for seed in (0, 0, 1))
    assert first == again != other and len(first) == len(other)


def test_no_row_is_skipped_for_its_images_and_they_are_surveyed(chat):
    small = noise()
    large = small.resize((1200, 1200), 0)
    records = [{"prompt": "?", "images": images} for images in ([small], [small, large], [])]
    rows = rows_of([*records, {"prompt": "?" * 100, "images": [small]}])
    prompts = PromptSet(rows, ChatFormat(chat.codec.folder), max_tokens=100)
    assert prompts.num_usable == 3
    assert sorted(len(prompt.images) for prompt in prompts.take(0, 3, seed=0)[0]) == [0, 1, 2]
    survey = str(prompts.survey())
    assert "4 unique prompts" in survey and "1 skipped as over 100 without their images" in survey
    assert "images: 4 in 3 rows, 2 distinct, 1 scaled down to 1,048,576 pixels" in survey
    assert "tokens an image: min 4, median 4, max 1,024" in survey
    assert prompts.room_for_images(max_total=1100) == 1028
    with pytest.raises(UserError, match=r"index 1 has 1,0\d\d tokens with its images.* Lower --max-image-pixels"):
        prompts.room_for_images(max_total=1030)


def test_prompts_of_images_alone_are_surveyed(chat):
    assert PromptSet(rows_of([{"prompt": "", "image": noise()}]), chat, 100).survey().images.num_images == 1


def test_a_model_without_a_tower_refuses_the_first_row_with_an_image(models):
    rows = rows_of([{"prompt": "?", "image": None}, {"prompt": "?", "image": noise()}])
    with pytest.raises(UserError, match=r"data, index 1: Images need Qwen3\.5 with its vision tower"):
        PromptSet(rows, ChatFormat(models("text")), 100).check_template()


def test_sft_trains_on_answers_and_never_on_images(chat):
    answer = {"role": "assistant", "content": "Yes"}
    record = {"messages": [user("<image>"), answer, user("<image>"), answer], "images": [noise(0), noise(1)]}
    examples = ExampleSet(read_demonstrations(as_sources([record], "data")), chat, 200)
    (datum,) = to_data(examples)
    assert chat.codec.decode(datum.response_tokens[datum.mask].tolist()) == "Yes<|im_end|>" * 2
    assert [span.image for span in find_spans(datum.input_tokens, datum.images)] == list(examples[0].images)
    assert examples.show(examples[0]).count(MARKUP) == examples.survey().images.num_images == 2


def ask(server, *content, **options):
    return server.client.chat.completions.create(model=MODEL, messages=[user(*content)], **options)


def test_the_endpoint_takes_data_urls_as_a_program_would_give_them(server):
    pictures = [noise(0), noise(1, 96)]
    parts = [url_part(data_url(picture)) for picture in pictures]
    reply = ask(server, parts[0], text("or"), parts[1], extra_body={"return_token_ids": True})
    tokens, placed = server.chat.encode_with_images([user(part(pictures[0]), text("or"), part(pictures[1]))])
    request = server.sampler.requests[-1]
    assert (tuple(request.prompt_tokens), request.images) == (tokens, placed)
    assert (request.images[1].pixels() == pictures[1]).all()
    assert reply.usage.prompt_tokens == len(tokens)
    assert reply.choices[0].prompt_token_ids == list(with_pad_tokens(tokens, placed))


def test_the_endpoint_reads_no_file_and_fetches_nothing(server, tmp_path):
    path = tmp_path / "a.png"
    noise().save(path)
    for given in (url_part(str(path)), url_part(path.as_uri()), url_part(server.url), {"image": str(path)}):
        with pytest.raises(openai.BadRequestError, match=r"content\[1\] is not supported: an image must be a data URL"):
            ask(server, text("?"), given)


def test_the_endpoint_refuses_bad_images_and_too_many(server, models, monkeypatch):
    good = url_part(data_url(noise()))
    with pytest.raises(openai.BadRequestError, match=r"content\[0\] is damaged"):
        ask(server, url_part(data_url(noise())[:-400]))
    with pytest.raises(openai.BadRequestError, match="over the limit of 256 images"):
        ask(server, *[url_part(data_url(noise(0, 2, 2)))] * 257)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        ask(server, *[url_part(data_url(noise(0, 400, 400).convert("1")))] * 32)
    with pytest.raises(openai.BadRequestError, match="in a user's or a tool's message"):
        server.client.chat.completions.create(model=MODEL, messages=[{"role": "system", "content": [good]}, user("?")])
    monkeypatch.setattr(images, "MAX_REQUEST_PIXELS", 64 * 64)
    with pytest.raises(openai.BadRequestError, match=r"content\[1\] is over the limit of 4,096 pixels a request"):
        ask(server, good, good)
    with serve(ChatFormat(models("text"))) as blind, pytest.raises(openai.BadRequestError, match="log says why"):
        ask(blind, good)


def test_a_large_request_counts_as_several_open_ones(chat, monkeypatch):
    monkeypatch.setattr(gate, "TEXT_REQUEST_BYTES", 1000)
    with serve(chat, limits=Limits(max_open_requests=3)) as server:
        server.sampler.is_held = True
        with ask(server, url_part(data_url(noise())), stream=True):
            wait_until(lambda: server.sampler.num_running)
            with pytest.raises(openai.RateLimitError):
                ask(server, "Hi")
            server.sampler.is_held = False
