"""A KV cache whose rows come and go."""

from collections.abc import Sequence

from specalign.target.cache import KVCache


class BatchCache(KVCache):
    """Every row ends at the last slot, with padding before it, which is the layout that every architecture takes."""

    def __init__(self, prefix: KVCache, num_rows: int, length: int, room: int) -> None:
        """Each row starts as a copy of the first `length` entries of `prefix`, with room for more."""
        super().__init__()
        for index, source in enumerate(prefix.layers):
            if source.is_initialized:
                layer = self.layer(index)
                layer.keys, layer.values = (b[:, :, :length].expand(num_rows, -1, -1, -1) for b in source.buffers)
                layer.length, layer.is_initialized = length, True
                layer.reserve(length + max(room, 1))

    def put_row(self, row: int, source: KVCache, source_row: int, length: int) -> None:
        """The row becomes the first `length` entries of a row of `source`."""
        for layer, other in zip(self.filled_layers(), source.filled_layers(), strict=True):
            for buffer, entries in zip(layer.buffers, other.buffers, strict=True):
                # A value that overflowed in the row before would get through the mask.
                buffer[row, :, : layer.length - length] = 0
                buffer[row, :, layer.length - length : layer.length] = entries[source_row, :, :length]

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Row i becomes old row `rows[i]`. Only rows that move are copied, and they must come from the tail."""
        for layer in self.filled_layers():
            for new, old in enumerate(rows):
                if new != old:
                    for buffer in layer.buffers:
                        buffer[new, :, : layer.length] = buffer[old, :, : layer.length]
            layer.keys, layer.values = (buffer[: len(rows)] for buffer in layer.buffers)

    def keep_last(self, length: int) -> None:
        """Drops the slots that are padding in every row, without a copy."""
        if dropped := self.length - length:
            for layer in self.filled_layers():
                layer.keys, layer.values = (buffer[:, :, dropped:] for buffer in layer.buffers)
                layer.length = length
