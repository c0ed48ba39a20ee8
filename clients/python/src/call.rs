//! A Rust future, which a thread waits for or an event loop polls.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use pyo3::exceptions::{PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;
use tenure::Result;

use crate::argument::Seconds;
use crate::bell::Bell;
use crate::process::PerProcess;
use crate::value::{Value, raise};

/// How long the main thread sleeps between two looks for Ctrl-C.
const SIGNAL_GAP: Duration = Duration::from_millis(50);

thread_local! {
    static NOTICES: RefCell<Vec<Value>> = const { RefCell::new(Vec::new()) };
}

/// Tells the listener of the call that is being polled, once that poll is over. No Python code may
/// run inside a poll: it could give the GIL to a thread that then blocks on the call's mutex.
pub fn notify(notice: impl Into<Value>) {
    NOTICES.with_borrow_mut(|notices| notices.push(notice.into()));
}

/// Locks `mutex`. A panic under it has already reached Python as an exception.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A call's future, until it ends, and whoever polled it last.
pub struct Work {
    pub future: Option<BoxFuture<'static, Result<Value>>>,
    pub waker: Option<Waker>,
}

#[pyclass(frozen, generic, module = "tenure._native")]
pub struct Call {
    pub work: PerProcess<Arc<Mutex<Work>>>,
    then: Option<Py<PyAny>>,
    listener: Option<Py<PyAny>>,
}

/// Wakes a thread. The flag is its own, since a listener or a signal handler may park there too.
struct Sleeper(Thread, AtomicBool);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.1.store(true, Ordering::Release);
        self.0.unpark();
    }
}

impl Sleeper {
    /// Sleeps until it is woken, or for `limit`.
    fn sleep(&self, limit: Duration) {
        let began = Instant::now();
        while !self.1.swap(false, Ordering::Acquire)
            && let Some(left) = limit.checked_sub(began.elapsed())
        {
            thread::park_timeout(left);
        }
    }
}

/// Drives `future` on this thread for at most `limit`.
pub fn block_briefly(future: impl Future, limit: Duration) {
    let sleeper = Arc::new(Sleeper(thread::current(), AtomicBool::new(false)));
    let (waker, began) = (Waker::from(sleeper.clone()), Instant::now());
    let mut future = std::pin::pin!(future);
    while future.poll_unpin(&mut Context::from_waker(&waker)).is_pending()
        && let Some(left) = limit.checked_sub(began.elapsed())
    {
        sleeper.sleep(left);
    }
}

impl Call {
    pub fn new<T: Into<Value>>(
        future: impl IntoFuture<Output = Result<T>, IntoFuture: Send + 'static>,
    ) -> Self {
        let future = future.into_future().map_ok(|output| -> Value { output.into() });
        let work = Work { future: Some(Box::pin(future)), waker: None };
        Self { work: PerProcess::new(Arc::new(Mutex::new(work))), then: None, listener: None }
    }

    fn step<'py>(&self, py: Python<'py>, waker: &Waker) -> PyResult<Option<Bound<'py, PyAny>>> {
        let polled = {
            let mut work = lock(self.work.require(py)?);
            let Some(future) = &mut work.future else {
                return Err(PyRuntimeError::new_err("the call has ended"));
            };
            let polled = future.poll_unpin(&mut Context::from_waker(waker));
            work.future.take_if(|_| polled.is_ready());
            work.waker = Some(waker.clone());
            polled
        };
        for notice in NOTICES.take() {
            if let Some(listener) = &self.listener {
                listener.call1(py, (notice,))?;
            }
        }
        let Poll::Ready(outcome) = polled else { return Ok(None) };
        let value = outcome.map_err(|error| raise(py, error))?.into_pyobject(py)?;
        match &self.then {
            Some(then) => then.bind(py).call1((value,)).map(Some),
            None => Ok(Some(value)),
        }
    }
}

#[pymethods]
impl Call {
    /// A call with nothing to do.
    #[staticmethod]
    fn done() -> Self {
        Self::new(std::future::ready(Ok(())))
    }

    /// The same call, with its result passed through `then` and its notices given to `listener`.
    #[pyo3(signature = (then, listener = None))]
    fn then(&self, py: Python<'_>, then: Py<PyAny>, listener: Option<Py<PyAny>>) -> PyResult<Self> {
        Ok(Self {
            work: PerProcess::new(self.work.require(py)?.clone()),
            then: Some(then),
            listener,
        })
    }

    /// Waits without the GIL. Only the main thread handles signals, so only it wakes for them.
    fn wait<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Seconds>,
        is_main_thread: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let sleeper = Arc::new(Sleeper(thread::current(), AtomicBool::new(false)));
        let (waker, began) = (Waker::from(sleeper.clone()), Instant::now());
        let timeout = timeout.map_or(Duration::MAX, |timeout| timeout.0);
        let gap = if is_main_thread { SIGNAL_GAP } else { Duration::MAX };
        loop {
            if let Some(value) = self.step(py, &waker)? {
                return Ok(value);
            }
            let left = timeout.checked_sub(began.elapsed());
            let left = left.ok_or_else(|| PyTimeoutError::new_err("nothing came in time"))?;
            py.detach(|| sleeper.sleep(left.min(gap)));
            py.check_signals()?;
        }
    }

    /// Its result, in a tuple. Or else nothing, and `ticket` rings when it is worth asking again.
    fn poll<'py>(
        &self,
        py: Python<'py>,
        bell: &Bell,
        ticket: u64,
    ) -> PyResult<Option<(Bound<'py, PyAny>,)>> {
        Ok(self.step(py, &bell.waker(ticket))?.map(|value| (value,)))
    }

    /// Drops the future now. A traceback can keep the call itself alive for any length of time.
    fn cancel(&self) {
        drop(self.work.get().and_then(|work| lock(work).future.take()));
    }
}
