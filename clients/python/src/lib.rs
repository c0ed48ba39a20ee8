//! The Rust client, bound for Python.
