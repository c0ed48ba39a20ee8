//! Arguments from Python. A number that no Rust type can carry is `Invalid`, like any other bad input.

use std::time::Duration;

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use tenure::Error;

use crate::value::raise;

/// Calls a builder's method, if there is a value for it.
pub fn given<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

/// A number of seconds, or a `timedelta`.
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds: f64 = object.extract().or_else(|error| {
            object.call_method0("total_seconds").map_err(|_| error)?.extract::<f64>()
        })?;
        Duration::try_from_secs_f64(seconds).map(Self).map_err(|_| {
            let message = format!("{seconds:?} s is no duration: it must be finite, and 0 or more");
            raise(object.py(), Error::invalid(message))
        })
    }
}

/// An integer that cannot be negative.
pub struct Count<T>(pub T);

impl<T: TryFrom<u64>> FromPyObject<'_, '_> for Count<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let number = match object.extract::<u64>() {
            Err(error) if !error.is_instance_of::<PyOverflowError>(py) => return Err(error),
            number => number.ok(),
        };
        number.and_then(|number| T::try_from(number).ok()).map(Self).ok_or_else(|| {
            raise(py, Error::invalid(format!("{} is negative, or too large", &*object)))
        })
    }
}
