//! Metrics, probes and the web page.
