//! A flash sale whose stock is in a SQL table.

fn main() {}
