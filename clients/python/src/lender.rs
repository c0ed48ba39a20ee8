//! A value that calls borrow, and that can be taken back from under them.
//!
//! Python may release a guard, or close a stream, while another thread or task waits on it.

use std::future::ready;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use futures_util::FutureExt;
use tenure::Result;

use crate::call::{Call, Work, lock};
use crate::process::PerProcess;
use crate::value::Value;

/// What a call comes to if the value has gone.
type Otherwise = fn() -> Result<Value>;

pub struct Lender<T>(PerProcess<Mutex<Loans<T>>>);

struct Loans<T> {
    value: Option<Arc<T>>,
    calls: Vec<(Weak<Mutex<Work>>, Otherwise)>,
}

impl<T> Lender<T> {
    pub fn new(value: T) -> Self {
        let loans = Loans { value: Some(Arc::new(value)), calls: Vec::new() };
        Self(PerProcess::new(Mutex::new(loans)))
    }

    /// Whether it came from the process that this one was forked from.
    pub fn is_inherited(&self) -> bool {
        self.0.get().is_none()
    }

    /// Looks at the value, unless it has gone or is inherited.
    pub fn look<R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        lock(self.0.get()?).value.as_deref().map(look)
    }

    /// A call that uses the value. None if it is inherited.
    pub fn lend<F, R>(&self, otherwise: Otherwise, work: impl FnOnce(Arc<T>) -> F) -> Option<Call>
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Into<Value>,
    {
        let mut loans = lock(self.0.get()?);
        let Some(value) = loans.value.clone() else { return Some(Call::new(ready(otherwise()))) };
        let call = Call::new(work(value));
        loans.calls.retain(|(work, _)| work.strong_count() > 0);
        loans.calls.push((Arc::downgrade(call.work.get()?), otherwise));
        Some(call)
    }

    /// Ends the calls that use the value, and gives it back, once.
    pub fn take(&self) -> Option<T> {
        let mut loans = lock(self.0.get()?);
        for (work, otherwise) in mem::take(&mut loans.calls) {
            let Some(work) = work.upgrade() else { continue };
            let mut work = lock(&work);
            if let Some(future) = &mut work.future {
                // What has come about is still told: a loss, above all.
                let outcome = future.now_or_never().unwrap_or_else(otherwise);
                *future = Box::pin(ready(outcome));
                work.waker.take().into_iter().for_each(Waker::wake);
            }
        }
        Arc::into_inner(loans.value.take()?)
    }
}

impl<T> Drop for Lender<T> {
    fn drop(&mut self) {
        self.take();
    }
}
