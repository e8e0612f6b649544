"""Keys and values that stay in the caller's own arrays."""

from dataclasses import dataclass

import numpy as np

from edgeattn.op.spec import Array


@dataclass(frozen=True, eq=False)
class CallerPages:
    """Checked: every table entry that a length reaches lies in its pool. Dense keys are one long page."""

    keys: Array
    """(pages, page_size, kv_heads, head_dim) with any strides: float32, float16, bfloat16 or fp8."""
    values: Array
    query_lens: Array
    """int32 (sequences,), as is `kv_lens`."""
    kv_lens: Array
    key_table: Array
    """Contiguous int32 (sequences, pages a sequence), as is `value_table`."""
    value_table: Array
    key_descale: Array
    """Contiguous float32 (sequences, kv_heads), as is `value_descale`."""
    value_descale: Array

    def gather(self, sequence: int) -> tuple[Array, Array]:
        """One sequence's keys and values, as float32 (tokens, kv_heads, dim). They may be views."""
        length = int(self.kv_lens[sequence])

        def of(pool: Array, table: Array, descale: Array) -> Array:
            if 0 < length <= pool.shape[1]:
                stored = pool[table[sequence, 0], :length]
            else:
                page, slot = np.divmod(np.arange(length), max(pool.shape[1], 1))
                stored = pool[table[sequence, page], slot]
            tokens: Array = stored.astype(np.float32, copy=False)
            return tokens if (descale[sequence] == 1).all() else tokens * descale[sequence, :, None]

        keys = of(self.keys, self.key_table, self.key_descale)
        return keys, of(self.values, self.value_table, self.value_descale)
