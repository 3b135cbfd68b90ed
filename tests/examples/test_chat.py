import importlib
import json

import hypothesis
import pytest
from gguf import TokenType
from hypothesis import strategies as st

for module in ("jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module, reason="needs the examples extra")
chat = importlib.import_module("chat")
tiny_llama = importlib.import_module("tests.examples.tiny_llama")

#: `_` stands for SentencePiece's mark for a space.
SCORES = {"bc": -1, "ab": -2, "_a": -3, "__": -4, "xy": -5, "yz": -5, "abc": -6, "___": -4}
SCORES |= dict.fromkeys("_abcxyz", -9)
KINDS = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
KINDS |= dict.fromkeys(("[a", "a]]"), TokenType.USER_DEFINED)
KINDS |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
PIECES = [*KINDS, *SCORES]


def from_metadata(**given):
    return chat.chat_from_gguf({f"tokenizer.ggml.{key}": value for key, value in given.items()})


def sentence_piece(**more):
    return from_metadata(
        model="llama",
        tokens=[piece.replace("_", "\u2581") for piece in PIECES],
        scores=[SCORES.get(piece, 0) for piece in PIECES],
        token_type=[KINDS.get(piece, TokenType.NORMAL) for piece in PIECES],
        **more,
    )


def byte_level(**more):
    return from_metadata(
        model="gpt2",
        tokens=[*tiny_llama.PIECES, "12", "123", "34"],
        merges=["t h", "th e", "3 4", "1 2"],
        token_type=[TokenType.CONTROL] * 2 + [TokenType.NORMAL] * (len(tiny_llama.PIECES) + 1),
        bos_token_id=0,
        **more,
    )


def spelled(tokens):
    return " ".join(PIECES[token] for token in tokens)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("", "", id="no prefix for no text"),
        pytest.param("abc", "_a bc", id="the best score first"),
        pytest.param("xabc", "_ x abc", id="merged symbols merge again"),
        pytest.param("xyz", "_ xy z", id="the leftmost of equal scores"),
        pytest.param(" ", "__", id="a prefix before a space"),
        pytest.param(" a", "_ _a", id="a prefix before a leading space"),
        pytest.param("    ", "___ __", id="equal scores of different lengths"),
        pytest.param("é\n", "_ <0xC3> <0xA9> <0x0A>", id="bytes"),
        pytest.param("<s>a</s>a", "<s> _a </s> _a", id="a space after a special token"),
        pytest.param("<s> a", "<s> _ _a", id="and before a space that is there"),
        pytest.param("<s></s>", "<s> </s>", id="but not between special tokens"),
        pytest.param("a<unk>a", "_a <unk> _a", id="the unknown token is special"),
        pytest.param("[a]]", "_ <0x5B> a]]", id="the longer of overlapping tokens"),
    ],
)
def test_sentence_piece_divides_text_as_llama_cpp_does(text, expected):
    assert spelled(sentence_piece().tokenizer.encode(text)) == expected


def test_a_file_can_turn_off_the_prefix_and_the_start_token():
    assert spelled(sentence_piece().encode("a")) == "<s> _a"
    bare = sentence_piece(add_space_prefix=False, add_bos_token=False)
    assert spelled(bare.encode("a</s>a")) == "a </s> a"
    assert bare.tokenizer.decode(bare.encode(" a")) == " a"


def test_a_character_without_a_piece_or_bytes_is_refused():
    pieces = ["<unk>", "<s>", "</s>", "\u2581"]
    small = from_metadata(model="llama", tokens=pieces, token_type=[2, 3, 3, 1])
    with pytest.raises(ValueError, match="has no 'é'"):
        small.encode("é")


@pytest.mark.parametrize(
    ("family", "expected"),
    [("gpt-2", ["12", "34"]), ("smollm", list("1234")), ("llama-bpe", ["", "123", "4"])],
)
def test_each_pre_tokenizer_groups_digits_its_own_way(family, expected):
    built = byte_level(pre=family)
    assert [built.tokenizer.decode([token]) for token in built.encode("1234")] == expected


def test_a_folder_without_a_template_opens_with_its_start_token(tmp_path):
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    processor = {
        "type": "TemplateProcessing",
        "single": [start, {"Sequence": text}],
        "pair": [start, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    }
    description = tiny_llama.tokenizer_json() | {"post_processor": processor}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert chat.chat_from_folder(tmp_path).encode("the") == [0, tiny_llama.PIECES.index("the")]


@pytest.mark.parametrize("build", [sentence_piece, byte_level])
@hypothesis.given(text=st.text(" abcthe\né\N{LLAMA}\N{REPLACEMENT CHARACTER}"))
def test_a_stream_gives_back_the_text(build, text):
    built = build()
    assert "".join(built.stream(built.encode(text))) == text


def test_a_stream_shows_each_character_once_it_is_whole():
    tokens = [PIECES.index(piece) for piece in ("_a", "<0xC3>", "<0xA9>", "<s>", "_a", "<0xC3>")]
    assert list(sentence_piece().stream(tokens)) == ["a", "é", " a", "\N{REPLACEMENT CHARACTER}"]
