"""Search and `recall` find the same text in each script."""

# ruff: noqa: RUF001

import asyncio
import unicodedata

import pytest

from sojourn_server.core import matching
from sojourn_server.slices import sliced
from sojourn_server.tools import recall
from tests.history.support import agent, plain, say
from tests.history.test_memory import obedient, texts, use
from tests.history.test_search import search

# Each text, with queries that must find it and no other.
FOUND_BY = {
    "我下周去北京出差": ["北京", "京", "出差 北京"],
    "昨日寿司を食べました": ["寿司", "食べる"],
    "ガラスのコップ": ["ｶﾞﾗｽ", unicodedata.normalize("NFD", "ガラス")],
    "カラスがいる": ["カラス"],
    "ฉันชอบกินข้าวผัด": ["ข้าวผัด", "ชอบ"],
    "ខ្ញុំ\u200bចូលចិត្ត\u200bកាហ្វេ": ["កាហ្វេ", "ចូលចិត្តកាហ្វេ"],
    "서울에서 커피를 마셨다": ["서울", "커피", "서울은", unicodedata.normalize("NFD", "커피")],
    "집은 멀다": ["집", "집에"],
    "मुझे किताबें पसंद हैं": ["किताब", "किताबों", "पसंद"],
    "ज़रूरी काम": ["जरूरी", "\u095bरूरी", "काम"],
    "நான் சென்னையில் இருக்கிறேன்": ["சென்னை"],
    "أُحِبُّ الْقَهْوَةَ": ["القهوة", "قهوة", "احب", "بالقهوة"],
    "قرأت كتابا رقم ٤٢": ["كِتَاب", "الكتاب", "42", "کتاب"],
    "שָׁלוֹם עוֹלָם": ["שלום", "השלום"],
    "אני גר בירושלים": ["יְרוּשָׁלַיִם", "לירושלים"],
    "İSTANBUL'DA ILIK bir gün": ["istanbul", "ılık", "İstanbul'dan"],
    "Die Straße der Häuser": ["STRASSE", "straẞe", "haus", "Straßen"],
    "Un cafe\u0301 à Łódź": ["café", "CAFE", "lodz"],
    "ΟΔΟΣ Αθηνάς": ["οδός", "αθηνας"],
    "Ｆｕｌｌ ｗｉｄｔｈ ９８７": ["full", "987"],
    "Я купил книгу в Москве": ["книга", "МОСКВА"],
    "two refunds for allergies": ["refund", "refunded", "allergic"],
    "great 👍🏽 ❤️": ["👍", "👍🏿", "❤"],
    "my 🐕": ["🐕"],
}


def ranked(texts, query):
    return recall.ranked(texts, list(map(recall.line_of, texts)), query)


async def test_search_finds_each_text_and_no_other(serve):
    client, _ = await serve(plain)
    for text in FOUND_BY:
        await say(client, text)
    found = {
        (text, query): [hit.snippet for hit in await search(client, query)]
        for text, queries in FOUND_BY.items()
        for query in queries
    }
    assert {asked: hits for asked, hits in found.items() if hits != [asked[0]]} == {}


async def test_recall_puts_each_text_first(serve):
    client, _ = await serve(obedient, **agent(memory="agent"))
    for text in FOUND_BY:
        await use(client, "s", "remember", text=text)
    found = {
        (text, query): (await use(client, "s", "recall", query=query)).splitlines()[0]
        for text, queries in FOUND_BY.items()
        for query in queries
    }
    assert {asked: best for asked, best in found.items() if not best.endswith(asked[0])} == {}
    for query in ("zebra", "猫", "🐈", "कमी"):
        assert await use(client, "s", "recall", query=query) == "Nothing matches."


@pytest.mark.parametrize(
    ("query", "best", "other"),
    [
        ("má", "má tôi", "ma tôi"),
        ("C++", "knows C++", "knows C"),
        ("running", "likes to run", "likes to swim"),
        ("art", "likes art", "likes a party"),
        ("ผู้ใช้แพ้อาหารอะไร", "ผู้ใช้แพ้ถั่ว", "ผู้ใช้ชอบแมว"),
        ("ユーザーの猫の名前は?", "猫はタマという", "コーヒーが好き"),
    ],
)
def test_the_closer_memory_comes_before_the_newer(query, best, other):
    newest_first = [matching.folded(other), matching.folded(best)]
    assert ranked(newest_first, query)[0] == 1


async def test_forgetting_spares_a_memory_that_differs_by_an_accent(serve):
    client, _ = await serve(obedient, **agent(memory="agent"))
    for text in ("má", "ma\u0301", "ma"):
        await use(client, "s", "remember", text=text)
    await use(client, "s", "forget", id=(await client.ListMemories()).memories[0].id)
    assert await texts(client) == ["ma"]


async def test_stems_are_tried_only_for_plain_words_that_nothing_holds(serve):
    client, _ = await serve(plain)
    for text in ("refund one", "refunds two", "refund three", "order12345 location"):
        await say(client, text)
    assert [hit.snippet for hit in await search(client, "refunds")] == ["refunds two"]
    for query in ('"refunded"', "order12399", "cats"):
        assert await search(client, query) == []
    page = await client.SearchSession(session_id="s", query="refunded", page_size=2)
    rest = await search(client, "refunded", page_token=page.next_page_token)
    assert [hit.snippet.split()[1] for hit in (*page.hits, *rest)] == ["three", "two", "one"]


async def test_terms_are_found_far_apart_and_across_the_pieces_of_a_long_text(serve):
    client, _ = await serve(plain)
    await say(client, f"{'é' * 15_990} split phrase here {'é ' * 20_000} needle")
    (hit,) = await search(client, 'needle "split phrase here"')
    assert hit.snippet.endswith("é  needle")


@pytest.mark.parametrize("fold", [matching.folded, matching.loose])
@pytest.mark.parametrize(
    "marks", ["\u0301\u0316", "\u0e48\u0e38", "\u0e48\uff9e", "\u0f73", "\u0e48\u0301\u0e38"]
)
def test_normalising_never_sorts_a_long_run_of_marks(fold, marks):
    assert len(fold("a" + marks * 100_000)) <= 61


async def test_other_work_runs_during_a_long_recall():
    ranking = asyncio.create_task(sliced(ranked, ["北京 é " * 400] * 200, "北京"))
    await asyncio.sleep(0)
    assert not ranking.done()
    assert len(await ranking) == 200
