//! A secured node's certificates and identities, as they stand. Both can be replaced while it runs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::sync::watch;
use tokio_rustls::rustls::pki_types::CertificateDer;

use super::caller::Login;
use super::trust::Subject;
use super::{Credential, Identities, Trust, denied};
use crate::model::Result;
use crate::wire::net::Network;
use crate::wire::tls::Secured;

/// A handle on them.
#[derive(Clone)]
pub(crate) struct Security(watch::Sender<Current>);

struct Current {
    trust: Arc<Trust>,
    logins: HashMap<Credential, Login>,
    refused_nodes: BTreeSet<String>,
}

impl Security {
    pub fn new(trust: Trust, identities: Identities) -> Self {
        let (logins, refused_nodes) = Default::default();
        let this = Self(watch::Sender::new(Current { trust: trust.into(), logins, refused_nodes }));
        this.set_identities(identities);
        this
    }

    pub fn trust(&self) -> Arc<Trust> {
        self.0.borrow().trust.clone()
    }

    pub fn set_trust(&self, trust: Trust) {
        self.0.send_modify(|current| current.trust = trust.into());
    }

    /// Ends the streams of each credential that has gone, or has other rights now.
    pub fn set_identities(&self, Identities { by_credential, refused_nodes }: Identities) {
        self.0.send_modify(|current| {
            let mut old = std::mem::take(&mut current.logins);
            for (credential, identity) in by_credential {
                let is_same = old.get(&credential).is_some_and(|it| it.identity == identity);
                let kept = is_same.then(|| old.remove(&credential)).flatten();
                current.logins.insert(credential, kept.unwrap_or_else(|| Login::new(identity)));
            }
            old.values().for_each(|login| login.withdrawn.cancel());
            current.refused_nodes = refused_nodes;
        });
    }

    /// `network`, for dialling peers with this node's certificate.
    pub fn secure(&self, network: Arc<dyn Network>) -> Arc<dyn Network> {
        let this = self.clone();
        Arc::new(Secured { network, dialler: move || this.trust().dialler.clone() })
    }

    pub(super) fn login(&self, credential: &Credential) -> Option<Login> {
        self.0.borrow().logins.get(credential).cloned()
    }

    /// What a caller's `chain` says, if it is good as of now.
    pub(super) fn judge(&self, chain: &[CertificateDer<'_>]) -> Result<Subject> {
        let verified = self.trust().verify(chain);
        let subject = verified.map_err(|it| denied(format!("the caller's certificate {it}")))?;
        if subject.is_node && self.0.borrow().refused_nodes.contains(&subject.name) {
            return Err(denied(format!("the certificate {:?} is in refused_nodes", subject.name)));
        }
        Ok(subject)
    }

    /// Resolves at each later change to either.
    pub(super) fn changes(&self) -> impl futures_util::Stream<Item = ()> + Send + use<> {
        futures_util::stream::unfold(self.0.subscribe(), async |mut changes| {
            changes.changed().await.ok().map(|()| ((), changes))
        })
    }
}
