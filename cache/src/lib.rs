//! Wire formats, selectors and the sharded watch cache.
