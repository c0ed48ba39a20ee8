//! The client's calls, one for one.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use tenure::client::{Inspect, StockCall};
use tenure::model::Name;
use tenure::{Result, SemaphoreLimits, Token};

use crate::argument::{Count, Seconds, given};
use crate::call::Call;
use crate::claim::{Owner, Request, Terms};
use crate::options::Options;
use crate::process::{PerProcess, enrol};
use crate::stream::Stream;
use crate::value::{Value, raise};

#[pyclass(frozen, module = "tenure._native")]
pub struct Client(Arc<PerProcess<tenure::Client>>);

impl From<tenure::Client> for Value {
    fn from(client: tenure::Client) -> Self {
        Self::Client(Client(enrol(client)))
    }
}

type Items = Vec<(String, Count<u64>)>;

fn amounts(items: Items) -> impl Iterator<Item = (String, u64)> {
    items.into_iter().map(|(key, quantity)| (key, quantity.0))
}

fn ask<T: Into<Value> + 'static>(question: Inspect<T>, stale: bool) -> Call {
    Call::new(if stale { question.stale() } else { question })
}

fn write<T: Into<Value> + 'static>(write: StockCall<T>, id: Option<&str>) -> Call {
    Call::new(given(write, id, |write, id| write.id(id)))
}

impl Client {
    fn call<T: Into<Value>, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(tenure::Client) -> F,
    ) -> PyResult<Call> {
        Ok(Call::new(work(self.0.require(py)?.clone())))
    }

    fn stock(&self, py: Python<'_>) -> PyResult<tenure::Stock> {
        Ok(self.0.require(py)?.stock())
    }
}

#[pymethods]
impl Client {
    #[staticmethod]
    fn connect(py: Python<'_>, options: &Options, lazy: bool) -> PyResult<Call> {
        let builder = options.builder().map_err(|error| raise(py, error))?;
        Ok(Call::new(builder.lazy(lazy).connect()))
    }

    fn capabilities(&self, py: Python<'_>) -> PyResult<Value> {
        Ok(self.0.require(py)?.capabilities().into())
    }

    fn close(&self, py: Python<'_>) -> PyResult<Call> {
        self.call(py, |client| async move {
            client.close().await;
            Ok(())
        })
    }

    fn acquire(
        &self,
        py: Python<'_>,
        request: &Request,
        terms: &Terms,
        owner: Option<&Owner>,
    ) -> PyResult<Call> {
        Ok(request.acquire(self.0.require(py)?, terms, owner))
    }

    fn detach(
        &self,
        py: Python<'_>,
        request: &Request,
        terms: &Terms,
        request_id: Option<&str>,
    ) -> PyResult<Call> {
        Ok(request.detach(self.0.require(py)?, terms, request_id))
    }

    fn extend(&self, py: Python<'_>, handle: String, lease: Seconds) -> PyResult<Call> {
        self.call(py, |client| async move { client.extend(handle.parse()?, lease.0).await })
    }

    fn release(&self, py: Python<'_>, handle: String) -> PyResult<Call> {
        self.call(py, |client| async move { client.release(handle.parse()?).await })
    }

    fn check(&self, py: Python<'_>, key: String, token: Count<Token>) -> PyResult<Call> {
        self.call(py, |client| async move { client.check(key, token.0).await })
    }

    fn list(&self, py: Python<'_>, prefix: &str, stale: bool) -> PyResult<Stream> {
        let keys = self.0.require(py)?.list(prefix);
        Ok(Stream::new(if stale { keys.stale() } else { keys }))
    }

    fn show(&self, py: Python<'_>, key: &str, stale: bool) -> PyResult<Call> {
        Ok(ask(self.0.require(py)?.show(key), stale))
    }

    fn watch(&self, py: Python<'_>, prefix: String) -> PyResult<Call> {
        self.call(py, |client| async move {
            Ok(Value::Stream(Box::new(Stream::new(client.watch(prefix).await?))))
        })
    }

    fn revoke(
        &self,
        py: Python<'_>,
        key: &str,
        token: Option<Count<Token>>,
        force: bool,
    ) -> PyResult<Call> {
        let revoke = given(self.0.require(py)?.revoke(key), token, |it, token| it.token(token.0));
        Ok(Call::new(if force { revoke.force() } else { revoke }))
    }

    fn status(&self, py: Python<'_>) -> PyResult<Call> {
        self.call(py, |client| async move { client.status().await })
    }

    fn leader(&self, py: Python<'_>, name: String) -> PyResult<Call> {
        self.call(py, |client| async move { client.election(name).leader().await })
    }

    fn observe(&self, py: Python<'_>, name: &str) -> PyResult<Stream> {
        Ok(Stream::new(self.0.require(py)?.election(name).observe()))
    }

    fn set_semaphore(
        &self,
        py: Python<'_>,
        key: String,
        capacity: Count<u32>,
        default_quota: Option<Count<u32>>,
        quotas: Vec<(String, Count<u32>)>,
    ) -> PyResult<Call> {
        let named = |(tenant, quota): (_, Count<u32>)| Ok((Name::new("tenant", tenant)?, quota.0));
        let quotas: Result<BTreeMap<_, _>> = quotas.into_iter().map(named).collect();
        let limits = SemaphoreLimits {
            capacity: capacity.0,
            default_quota: default_quota.map(|quota| quota.0),
            quotas: quotas.map_err(|error| raise(py, error))?,
        };
        self.call(py, |client| async move { client.set_semaphore(key, limits).await })
    }

    fn unset_semaphore(&self, py: Python<'_>, key: String) -> PyResult<Call> {
        self.call(py, |client| async move { client.unset_semaphore(key).await })
    }

    fn semaphore_info(
        &self,
        py: Python<'_>,
        key: &str,
        tenant: Option<&str>,
        stale: bool,
    ) -> PyResult<Call> {
        let question = self.0.require(py)?.semaphore_info(key);
        Ok(ask(given(question, tenant, |it, tenant| it.tenant(tenant)), stale))
    }

    fn add_stock(&self, py: Python<'_>, items: Items, id: Option<&str>) -> PyResult<Call> {
        Ok(write(self.stock(py)?.add(amounts(items)), id))
    }

    fn subtract_stock(&self, py: Python<'_>, items: Items, id: Option<&str>) -> PyResult<Call> {
        Ok(write(self.stock(py)?.subtract(amounts(items)), id))
    }

    fn set_stock(&self, py: Python<'_>, items: Items, id: Option<&str>) -> PyResult<Call> {
        Ok(write(self.stock(py)?.set(amounts(items)), id))
    }

    fn remove_stock(&self, py: Python<'_>, keys: Vec<String>, id: Option<&str>) -> PyResult<Call> {
        Ok(write(self.stock(py)?.remove(keys), id))
    }

    fn get_stock(&self, py: Python<'_>, keys: Vec<String>, stale: bool) -> PyResult<Call> {
        Ok(ask(self.stock(py)?.get_all(keys), stale))
    }

    fn reserve(
        &self,
        py: Python<'_>,
        items: Items,
        id: Option<&str>,
        expires_in: Option<Seconds>,
    ) -> PyResult<Call> {
        let reserve = given(self.stock(py)?.reserve(amounts(items)), id, |it, id| it.id(id));
        Ok(Call::new(given(reserve, expires_in, |it, limit| it.expires_in(limit.0))))
    }

    fn confirm(&self, py: Python<'_>, ids: Vec<String>, id: Option<&str>) -> PyResult<Call> {
        Ok(write(self.stock(py)?.confirm_all(ids), id))
    }

    fn cancel(&self, py: Python<'_>, ids: Vec<String>, id: Option<&str>) -> PyResult<Call> {
        Ok(write(self.stock(py)?.cancel_all(ids), id))
    }

    fn extend_reservations(
        &self,
        py: Python<'_>,
        ids: Vec<String>,
        expires_in: Seconds,
        id: Option<&str>,
    ) -> PyResult<Call> {
        Ok(write(self.stock(py)?.extend_all(ids, expires_in.0), id))
    }

    fn reservation(&self, py: Python<'_>, id: &str, stale: bool) -> PyResult<Call> {
        Ok(ask(self.stock(py)?.reservation(id), stale))
    }
}
