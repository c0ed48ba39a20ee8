//! The Rust client, bound for Python as `tenure._native`. The package around it is the public API.
//!
//! Whatever waits is a [`Call`](call::Call), which a thread or an event loop drives. Futures are
//! polled only under the GIL, and the client's own thread never takes it: so renewal goes on
//! whatever Python is doing, and a fork finds no mutex of this crate locked.

mod argument;
mod bell;
mod call;
mod claim;
mod client;
mod lender;
mod options;
mod process;
mod stream;
mod value;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::bell::Bell;
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::claim::{Detached, Hold, Owner, Request, Terms};
    #[pymodule_export]
    use crate::client::Client;
    #[pymodule_export]
    use crate::options::Options;
    #[pymodule_export]
    use crate::process::pid;
    #[pymodule_export]
    use crate::stream::Stream;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::process::follow_forks()?;
        crate::process::close_clients_at_exit();
        module.add("WAIT_DEFAULT", tenure::model::limits::WAIT_DEFAULT.as_secs_f64())?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
