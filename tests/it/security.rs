//! TLS, identities and what each role may do.
