from names import greet
from prices import total


def test_a_total_keeps_its_cents():
    assert total([1.25, 2.5]) == 3.75


def test_a_greeting_has_the_name():
    assert greet("you") == "Hello, you"
