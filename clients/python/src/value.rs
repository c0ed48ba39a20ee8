//! Results and errors, on their way to the classes in `tenure._records` and `tenure._errors`.

use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};
use tenure::model::{
    Amount, Blocker, Change, ClaimInfo, Happened, Key, KeyInfo, Kind, Member, Mode, Name, Obstacle,
    Origin, Reservation, ReservationState, Rival, SemaphoreInfo, SetBy, Settled, Shortage, Status,
    StockLevel, Usage,
};
use tenure::provider::Capabilities;
use tenure::{Error, Leader, SemaphoreLimits};

use crate::claim::{Detached, Hold};
use crate::client::Client;
use crate::stream::Stream;

/// A Python object that is yet to be made. Making one runs Python code, which a poll must not.
pub enum Value {
    None,
    Bool(bool),
    Int(u64),
    Float(f64),
    Text(String),
    List(Vec<Value>),
    Dict(Vec<(Value, Value)>),
    /// A class of `tenure._records`, and its fields in order.
    Record(&'static str, Vec<Value>),
    Error(Error),
    Client(Client),
    Hold(Box<Hold>),
    Detached(Box<Detached>),
    Stream(Box<Stream>),
}

impl<'py> IntoPyObject<'py> for Value {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        static RECORDS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
        static ERROR_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        match self {
            Self::None => Ok(py.None().into_bound(py)),
            Self::Bool(it) => it.into_bound_py_any(py),
            Self::Int(it) => it.into_bound_py_any(py),
            Self::Float(it) => it.into_bound_py_any(py),
            Self::Text(it) => it.into_bound_py_any(py),
            Self::List(it) => it.into_bound_py_any(py),
            Self::Dict(it) => Ok(it.into_py_dict(py)?.into_any()),
            Self::Client(it) => it.into_bound_py_any(py),
            Self::Hold(it) => (*it).into_bound_py_any(py),
            Self::Detached(it) => (*it).into_bound_py_any(py),
            Self::Stream(it) => (*it).into_bound_py_any(py),
            Self::Record(class, fields) => {
                let import = || py.import("tenure._records").map(Bound::unbind);
                let class = RECORDS.get_or_try_init(py, import)?.bind(py).getattr(class)?;
                class.call1(PyTuple::new(py, fields)?)
            }
            Self::Error(it) => ERROR_OF.import(py, "tenure._errors", "error_of")?.call1((
                it.label(),
                it.to_string(),
                it.is_retryable(),
                Self::from(it.blocker().cloned()),
                Self::from(it.shortage().cloned()),
            )),
        }
    }
}

/// `error`, as an exception of its kind's class.
pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    Value::Error(error).into_pyobject(py).map_or_else(|failure| failure, PyErr::from_value)
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, T::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(values: Vec<T>) -> Self {
        Self::List(values.into_iter().map(T::into).collect())
    }
}

fn dict(pairs: impl IntoIterator<Item = (impl Into<Value>, impl Into<Value>)>) -> Value {
    Value::Dict(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
}

macro_rules! conversions {
    ($it:ident; $($($type:ty),+ => $value:expr;)*) => {$($(
        impl From<$type> for Value {
            fn from($it: $type) -> Self {
                $value
            }
        }
    )+)*};
}

macro_rules! record {
    ($class:ident: $($field:expr),+) => {
        Value::Record(stringify!($class), vec![$(Value::from($field)),+])
    };
}

impl From<()> for Value {
    fn from((): ()) -> Self {
        Self::None
    }
}

conversions! { it;
    bool => Self::Bool(it);
    u32 => Self::Int(it.into());
    u64 => Self::Int(it);
    f64 => Self::Float(it);
    Duration => Self::Float(it.as_secs_f64());
    String => Self::Text(it);
    &str, Key, Name, Kind, Mode, Happened, ReservationState => Self::Text(it.to_string());
    SetBy => Self::from(if it == SetBy::Operator { "operator" } else { "callers" });
    Settled => Self::Bool(it == Settled::Now);
    Error => Self::Error(it);
    tenure::Detached => Self::Detached(Box::new(Detached(it)));

    Arc<Origin> => record!(Origin: it.host.clone(), it.pid);
    Rival => record!(Rival: it.token, it.holds, it.age, it.label, it.origin);
    Blocker => {
        let (obstacle, used, limit) = match it.obstacle {
            Obstacle::Conflict => ("conflict", None, None),
            Obstacle::Capacity { used, limit } => ("capacity", Some(used), Some(limit)),
            Obstacle::Quota { used, limit } => ("quota", Some(used), Some(limit)),
        };
        let description = it.to_string();
        record!(Blocker: it.key, obstacle, used, limit, it.rival, it.waiting, description)
    };
    Leader => record!(Leader: it.value, it.token, it.origin);
    ClaimInfo => record!(ClaimInfo: it.token, it.mode, it.permits, it.tenant, it.id, it.label,
        it.origin, it.age, it.ends_in, it.detached, it.revoked, it.lingering);
    KeyInfo => record!(KeyInfo: it.key, it.kind, it.holders, it.waiters, it.holder_count,
        it.waiter_count, it.usage, it.level);
    Change => record!(Change: it.key, it.kind, it.what, it.claim, it.reservation, it.level);
    Usage => record!(Usage: it.limit.map(|limit| limit.0), it.limit.map(|limit| limit.1), it.used,
        it.free(), it.waiting);
    SemaphoreLimits => record!(SemaphoreLimits: it.capacity, it.default_quota, dict(it.quotas));
    SemaphoreInfo =>
        record!(SemaphoreInfo: it.key, it.usage, dict(it.tenants), it.more_tenants, it.limits);
    StockLevel => record!(StockLevel: it.key, it.available, it.reserved);
    Shortage => record!(Shortage: it.wanted, it.level);
    Reservation => {
        let items = it.items.into_iter().map(|Amount { key, quantity }| (key, quantity));
        record!(Reservation: it.id, dict(items), it.state, it.expires_in)
    };
    Member => record!(Member: it.id, it.address, it.voter, it.reachable, it.lag);
    Status => record!(Status: it.cluster, it.node, it.leader, it.term, it.quorum, it.members,
        it.sessions, it.claims);
    Capabilities => record!(Capabilities: it.name, it.shared, it.multi_key, it.semaphores,
        it.operator_limits, it.detached, it.minimum_hold, it.stock, it.revoke, it.watch,
        it.detects_deadlock, it.fair, it.survives_failover);
}
