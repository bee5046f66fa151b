"""The operations of a transformer over a paged cache, on three back ends: reference, native and Triton."""
