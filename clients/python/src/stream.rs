//! A listing, a watch or an observed election, read one call at a time.

use futures_util::lock::Mutex;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use pyo3::prelude::*;
use tenure::{ErrorKind, Result};

use crate::call::Call;
use crate::lender::Lender;
use crate::process::inherited;
use crate::value::{Value, raise};

#[pyclass(frozen, generic, module = "tenure._native")]
pub struct Stream(Lender<Mutex<BoxStream<'static, Result<Value>>>>);

impl Stream {
    pub fn new<T: Into<Value> + 'static>(
        items: impl futures_util::Stream<Item = Result<T>> + Send + 'static,
    ) -> Self {
        Self(Lender::new(Mutex::new(items.map_ok(T::into).fuse().boxed())))
    }
}

#[pymethods]
impl Stream {
    /// A list of the next item, which is empty at the end. Cancelling the call loses no item.
    fn next(&self, py: Python<'_>) -> PyResult<Call> {
        let call = self.0.lend(
            || Ok(Value::List(Vec::new())),
            |items| async move {
                let mut items = items.lock().await;
                Ok(Value::List(Vec::from_iter(items.next().await.transpose()?)))
            },
        );
        call.ok_or_else(|| raise(py, inherited(ErrorKind::Invalid, "this stream")))
    }

    fn close(&self) {
        self.0.take();
    }
}
