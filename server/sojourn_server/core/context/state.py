"""What the model sees, as positions in the journal. It grows only at its end."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class ModelContext:
    seqs: list[int] = field(default_factory=list)
    proven: int = 0
    """How many of them a provider has accepted. The rest are suspected first if one refuses."""
    shortened: list[int] = field(default_factory=list)
    """Those that were withdrawn, and are sent in part or not at all."""
    erased: list[int] = field(default_factory=list)
    """Those of them that were withdrawn whole."""
    carried: list[int] = field(default_factory=list)
    """Those that the latest compaction kept word for word. They precede its summary."""
    tokens: int = 0
    unproven_tokens: int = 0
    fresh_tokens: int = 0
    """The tokens that were added since the last attempt to compact."""
    has_large_result: bool = False
    files_from: dict[str, int] = field(default_factory=dict)
    """By model: the reply before which it is sent no files, since it has refused them."""
    last_reply: int = 0
    last_model: str = ""
