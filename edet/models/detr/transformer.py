"""The encoder and decoder layers of all three detectors. They differ only in the attention that they are given."""

from typing import Any

from torch import Tensor, nn

from edet.models.detr.attention import Attention, linear
from edet.ops.dropout import add_with_dropout


class EncoderLayer(nn.Module):
    """Attention, then a feed-forward network, each added to its input and normalised."""

    def __init__(self, attention: nn.Module, width: int, hidden: int, dropout: float, gelu: bool = False) -> None:
        super().__init__()
        self.attention, self.attention_norm = attention, nn.LayerNorm(width)
        self.expand, self.contract, self.output_norm = linear(width, hidden), linear(hidden, width), nn.LayerNorm(width)
        self.activation = nn.GELU() if gelu else nn.ReLU(inplace=True)
        self.dropout = dropout

    def forward(self, tokens: Tensor, *attention_inputs: Any) -> Tensor:
        tokens = self.attention_norm(self.added(tokens, self.attention(*attention_inputs)))
        # In two dimensions, or the ReLU would work in place on a view, and autograd would copy all of it.
        hidden = self.activation(self.expand(tokens.flatten(0, 1)))
        return self.output_norm(self.added(tokens, self.contract(hidden).view_as(tokens)))

    def added(self, tokens: Tensor, change: Tensor) -> Tensor:
        return add_with_dropout(tokens, change, self.dropout if self.training else 0)


class DecoderLayer(EncoderLayer):
    """The queries attend to each other first, and then to the encoder's output."""

    def __init__(self, attention: nn.Module, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(attention, width, hidden, dropout)
        self.self_attention, self.self_attention_norm = Attention(width, heads), nn.LayerNorm(width)

    def forward(self, queries: Tensor, positions: Tensor, visible: Tensor | None, *memory: Any) -> Tensor:
        """queries and positions [B, Q, D]; visible, bool [Q, Q]. `memory` is the rest of the attention's inputs."""
        placed = queries + positions
        queries = self.self_attention_norm(self.added(queries, self.self_attention(placed, placed, queries, visible)))
        return super().forward(queries, queries + positions, *memory)
