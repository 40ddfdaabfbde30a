import pytest


@pytest.fixture
def refund():
    """A tool that counts its runs."""

    def refund() -> str:
        """Gives money back."""
        refund.runs += 1
        return "refunded"

    refund.runs = 0
    return refund
