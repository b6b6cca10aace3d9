"""Data files give the same result however they were saved, and a broken one is reported by its line."""

import json
import re

import pytest
import texts

CONVERSATIONS = [
    [{"role": "user", "content": f"Grüße\u2028[{number}],"}, {"role": "assistant", "content": "a\r\nb"}]
    for number in range(3)
]
RECORDS = [{"messages": messages} for messages in CONVERSATIONS]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        json.dumps(RECORDS),
        "\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n") + "\n",
    ],
)
def test_conversations_as_people_save_them(text, encoding, path):
    path.write_bytes(text.encode(encoding))
    assert [messages for _, messages in texts.read_conversations(path)] == CONVERSATIONS


@pytest.mark.parametrize("opening", ["\n", "[\n"])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINES[1][:-1].encode(), "not valid JSON"),
        (LINES[1][:30].encode(), "not valid JSON"),
        (LINES[1].encode("cp1252", "ignore"), "Save the file as UTF-8"),
        (b'{"messages": [], "tools": [{}]}', '"tools" is not supported'),
        (b'{"prompt": "a"}', 'expected {"messages"'),
        (b'{"messages": [{"role": "user"}]}', 'message 1 needs a "content"'),
        (b'{"messages": [{"role": "human", "content": "a"}]}', "the role 'human'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no message of the assistant"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "speaks first"),
    ],
)
def test_a_broken_line_is_reported_by_its_number(opening, line, reason, path):
    path.write_bytes(f"{opening}{LINES[0]}\r\n\r\n".encode() + line + f"\n{LINES[2]}\n".encode())
    with pytest.raises(ValueError, match=f"data.jsonl, line 4: .*{re.escape(reason)}"):
        texts.read_conversations(path)


@pytest.mark.parametrize(
    ("text", "reason"),
    [("\n", "is empty"), ("[]", "no conversations"), (f"[\n{LINES[0]},", "line 2: the array is not")],
)
def test_a_file_with_its_content_missing_is_refused(text, reason, path):
    with pytest.raises(ValueError, match="cannot be read"):
        texts.read_conversations(path)
    path.write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=reason):
        texts.read_conversations(path)


def test_text_from_windows_is_the_same_text(path):
    path.write_bytes("Grüße\r\n\r\n  two\r\n\r\n".encode("utf-8-sig"))
    assert texts.read_text(path) == "Grüße\n\n  two"
