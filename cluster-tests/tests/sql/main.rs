//! `tenure::sql` against real MariaDB and PostgreSQL servers.

fn main() {}
