//! A flash sale on a real database, with the gate and without.

fn main() {}
