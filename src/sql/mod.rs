//! Stock in your own SQL table, behind a fast gate.
