import random

import pytest

from sojourn import v1 as pb
from sojourn._reply import Preview
from tests.sdk.support import joined


def test_a_restart_repeats_nothing_that_was_shown():
    preview = Preview()
    for text, restart in [("one t", False), ("on", True), ("e two", False), ("one two!", True)]:
        preview.add(pb.Delta(text=text, restart=restart))
    assert [(chunk, chunk.discard) for chunk in preview.chunks] == [
        ("one t", 0),
        ("wo", 0),
        ("!", 0),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_chunks_add_up_to_the_messages(seed):
    rng = random.Random(seed)

    def words():
        return "".join(rng.choices("ab", k=rng.randrange(4)))

    preview, messages = Preview(), []
    for _ in range(30):
        streamed = ""
        for _ in range(rng.randrange(6)):
            delta = pb.Delta(text=words(), restart=rng.random() < 0.3)
            streamed = delta.text if delta.restart else streamed + delta.text
            preview.add(delta)
        messages.append(rng.choice([streamed, streamed + words(), words()]))
        preview.complete(messages[-1])
        assert joined(preview.chunks) == "\n\n".join(filter(None, messages))
