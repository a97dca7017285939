"""Catalogues as people save them, and the faults that they make."""

import re

import numpy as np
import pytest

from onward_protocol.errors import OnwardError
from onward_worker.tasks.recommendation import catalogue as module
from onward_worker.tasks.recommendation.catalogue import load_catalogue
from onward_worker.tasks.recommendation.catalogue_file import read_items

VOCAB = 1000
ITEMS = [("sku-é", [12, 840, 77]), ("007", [5])]
CSV = "id,tokens\nsku-é,12 840 77\n007,5\n"
JSON = '{"id": "sku-é", "tokens": [12, 840, 77]}\n{"id": "007", "tokens": [5]}\n'


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "catalogue"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("text", [CSV, JSON], ids=["csv", "json"])
def test_encodings_and_line_ends(save, text):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        for line_end in ("\n", "\r\n", "\r", "\n \n"):
            path = save(("\ufeff" + text.replace("\n", line_end).strip()).encode(encoding))
            assert [item[1:] for item in read_items(path, VOCAB)] == ITEMS


@pytest.mark.parametrize(
    "text",
    [
        'id,tokens\nsku-é,"[12, 840, 77]"\n007,[5]',
        'id,tokens\nsku-é,"(12, 840, 77)"\n007,"(5,)"',
        "id,tokens\nsku-é,[ 12 840  77]\n007,5.0",
        "sep=;\nID;Tokens;\nsku-é;12,840,77;\n;;\n007;5",
        'Spring items\n\nTokens\tname\tId\n12;840;77\t"two\nlines"\tsku-é\n5\t\t007',
        ' id , tokens, price\n sku-é , "12, 840, 77", 3\n007, 5',
        '{"ID": "sku-é", "Tokens": "12 840 77", "x": {}}\n{"tokens": [5.0], "id": "007"}',
        '{"id": "sku-\\u00e9", "tokens": ["12", "840", "77"]}\n{"id": "007", "tokens": 5}',
    ],
)
def test_other_spellings(save, text):
    assert [item[1:] for item in read_items(save(text), VOCAB)] == ITEMS


FAULTS = {
    "line 5: the id '007' is also on line 3": CSV + "\n007,6\nsku-é,6",
    "line 2: the id '1' is also on line 1": '{"id": 1, "tokens": [1]}\n{"id": "1", "tokens": [2]}',
    "line 4: the token 1000 is outside the vocabulary, 0 to 999": CSV + "a,1 1000",
    "line 3: the token -1 is outside": JSON + '{"id": 1, "tokens": [-1]}',
    "line 3: the token 99999999999 is outside": JSON + '{"id": 1, "tokens": [99999999999]}',
    "line 4: tokens must be integers, such as [12, 840], not '1.000'": CSV + "a,1.000",
    "line 4: tokens must be integers": CSV + 'a,"[1, 2"',
    "line 3: tokens must be integers": JSON + '{"id": 1, "tokens": [1, true]}',
    "line 4: tokens must be": CSV + "a,1-2",
    "line 4: 1,234 may be one token or two": CSV + 'a,"1,234"',
    "line 4: it has 65 tokens; the limit is 64": CSV + "a," + "1 " * 65,
    "line 4: it has no tokens": CSV + "a",
    "line 3: it has no tokens": JSON + '{"id": 1, "token": [1]}',
    "line 4: it has no id": CSV + ",1",
    "line 3: the id 1.5 is neither": JSON + '{"id": 1.5, "tokens": [1]}',
    "line 3: the id True is neither": JSON + '{"id": true, "tokens": [1]}',
    "line 4: the id has over 1024 characters": CSV + "a" * 1025 + ",1",
    "line 4: it has more cells than the header": CSV + "a,[1, 2]",
    "line 2: it has more cells than the header": "id,tokens,\na,1,2",
    "line 4: it is not valid CSV": CSV + 'a,"1\nb,2\n',
    "line 1: it is above the header": "a,1\n" + CSV,
    "line 1: two columns are named id": "id,tokens,ID\na,1,b",
    "line 3: it is not one JSON object": JSON + '{"id": 1, "tok',
    "line 3: it is not a JSON object": JSON + "[1]",
    "line 1: it is over 131,072 characters": JSON.replace("\n", "") * 2000,
    "line 2: it is not UTF-8": CSV.encode("cp1252"),
    "line 1: it is not UTF-8": JSON.encode("cp1252"),
    "line 1: it is not UTF-8; save": CSV.encode("utf-16-le"),
    "it is damaged": CSV.encode("utf-16")[:-1],
    "it is a JSON array": '[{"id": 1, "tokens": [1]}]',
    "it begins with neither a JSON object nor a CSV header": "a,1\nb,2",
    "it has no items": "id,tokens\n",
    "it has no": "",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_line(save, fault):
    path = save(FAULTS[fault])
    with pytest.raises(OnwardError, match=re.escape(f"catalogue {path}: {fault}")):
        load_catalogue(str(path), VOCAB)


def test_the_first_ten_faults_are_listed_in_order(save):
    def lines_at_fault(text):
        with pytest.raises(OnwardError) as raised:
            load_catalogue(str(save(text)), VOCAB)
        message = str(raised.value)
        return list(map(int, re.findall(r"line (\d+): ", message))), "Later lines" in message

    assert lines_at_fault(CSV + 'a,1000\n007,1\nb,1,2\nc,1\nc,2\nd,"') == ([4, 5, 6, 8, 9], False)
    assert lines_at_fault(JSON + "{\n[]\n{}\n" + JSON) == ([3, 4, 5, 6, 7], False)
    assert lines_at_fault(CSV + "a,1000\n" * 10) == (list(range(4, 14)), False)
    for repeated in ("a,1000\n", "007,1\n", "a,1000\n007,1\n"):
        assert lines_at_fault(CSV + repeated * 50) == (list(range(4, 14)), True)


def test_a_missing_file(tmp_path):
    with pytest.raises(OnwardError, match=r"cannot read the catalogue .*No such file"):
        load_catalogue(str(tmp_path / "absent"), VOCAB)


def test_ids_come_back_as_given_even_if_their_hashes_collide(save, monkeypatch):
    monkeypatch.setattr(module, "hash", len, raising=False)
    lines = JSON + f'{{"id": {2**70}, "tokens": [9]}}\n{{"id": "008", "tokens": [5]}}'
    catalogue = load_catalogue(str(save(lines)), VOCAB)
    assert (len(catalogue), catalogue.depth) == (4, 3)
    assert list(map(catalogue.id_at, range(4))) == ["007", "008", 2**70, "sku-é"]
    assert np.array_equal(catalogue.places_of([2**70, "008", "009"]), [1, 2])
