"""A left-padded KV cache for plain decoding with continuous batching."""

from collections.abc import Sequence

from specalign.target.cache import KVCache


class BatchCache(KVCache):
    """Holds one sequence in each batch row, and lets sequences join and leave between steps.

    Every sequence ends at the last slot, with padding before it, because every architecture accepts that layout.
    """

    def __init__(self, prefix: KVCache, num_rows: int, length: int, room: int) -> None:
        """Starts each row as a copy of the first `length` entries of `prefix`, with `room` free slots after them."""
        super().__init__()
        for index, prefix_layer in enumerate(prefix.layers):
            if not prefix_layer.is_initialized:
                continue
            layer = self.layer(index)
            layer.keys = prefix_layer.keys[:, :, :length].expand(num_rows, -1, -1, -1)
            layer.values = prefix_layer.values[:, :, :length].expand(num_rows, -1, -1, -1)
            layer.length = length
            layer.is_initialized = True
            # Growing by at least one slot turns the expanded views into real copies.
            layer.reserve(length + max(room, 1))

    def put_row(self, row: int, source: KVCache, source_row: int, length: int) -> None:
        """Overwrites `row` with the first `length` entries of `source_row` in `source`, padded on the left."""
        for layer, source_layer in zip(self.filled_layers(), source.filled_layers(), strict=True):
            num_padding = layer.length - length
            for buffer, source_buffer in zip(layer.buffers, source_layer.buffers, strict=True):
                # An inf or NaN left by the row's previous sequence would get through the attention mask.
                buffer[row, :, :num_padding] = 0
                buffer[row, :, num_padding : layer.length] = source_buffer[source_row, :, :length]

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Shrinks the batch, so that row i holds what row `rows[i]` held.

        Only rows that move are copied. They must come from the end of the batch, or one could be overwritten first.
        """
        for layer in self.filled_layers():
            for new_row, old_row in enumerate(rows):
                if new_row == old_row:
                    continue
                for buffer in layer.buffers:
                    buffer[new_row, :, : layer.length] = buffer[old_row, :, : layer.length]
            layer.keys = layer.keys[: len(rows)]
            layer.values = layer.values[: len(rows)]

    def keep_last(self, length: int) -> None:
        """Drops all but the last `length` slots, without a copy. The dropped slots must be padding in every row."""
        num_dropped = self.length - length
        if num_dropped == 0:
            return

        for layer in self.filled_layers():
            layer.keys = layer.keys[:, :, num_dropped:]
            layer.values = layer.values[:, :, num_dropped:]
            layer.length = length
