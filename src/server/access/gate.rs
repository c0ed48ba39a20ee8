//! The one layer that every request passes: it checks the version, and finds out who calls.

use std::io;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode, Version};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use tonic::service::Routes;
use tonic::{Code, Status};

use super::caller::{Login, Standing};
use super::handshake::{self, Remote};
use super::{Caller, Credential, Identity, Security, audit, browser, denied};
use crate::model::{Error, ErrorKind, Result};
use crate::wire::net::{Connection, Incoming};
use crate::wire::{FORWARDED, version};

/// What a request is for.
#[derive(Clone, Copy, PartialEq)]
enum Door {
    /// `/healthz` and `/readyz`.
    Probe,
    Page,
    /// gRPC's own probe.
    Health,
    /// The public API, and reflection.
    Api,
    Peer,
}

impl Door {
    fn of(request: &Request) -> Option<Self> {
        let path = request.uri().path();
        let first = path.split('/').nth(1).unwrap_or_default();
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let door = match first {
            "tenure.v1.Tenure"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection" => Self::Api,
            "tenure.peer.v1.Peer" => Self::Peer,
            "grpc.health.v1.Health" => Self::Health,
            _ if first.starts_with("tenure.") && is_grpc(request) => return None,
            _ if matches!(path, "/healthz" | "/readyz") => return is_read.then_some(Self::Probe),
            _ => return is_read.then_some(Self::Page),
        };
        is_grpc(request).then_some(door)
    }
}

/// No browser can send this to another origin: it speaks no HTTP/2 in clear, and asks before it
/// sends this content type.
fn is_grpc(request: &Request) -> bool {
    let content_type = request.headers().get("content-type");
    request.version() == Version::HTTP_2
        && request.method() == Method::POST
        && content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
}

/// Why a request is not let in.
enum Refusal {
    /// Other credentials might do.
    Unknown(Error),
    Other(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Whom a node lets in.
pub(crate) struct Gate {
    security: Option<Security>,
    /// The host names that a browser may use, if it is held to them.
    own_names: Option<Vec<String>>,
    /// Who calls an unsecured node.
    anyone: Login,
}

impl Gate {
    /// Without `security`, anyone may do anything, and `own_names` can guard against DNS rebinding.
    pub fn new(security: Option<Security>, own_names: Option<Vec<String>>) -> Self {
        let anyone = Login::new(Identity::unrestricted("(anyone)".into()).into());
        Self { security, own_names, anyone }
    }

    /// Puts the gate in front of all of `routes`, and gives the connections to serve them on.
    pub fn guard(
        self,
        routes: Routes,
        incoming: Incoming,
    ) -> (Routes, BoxStream<'static, io::Result<Connection<Arc<Remote>>>>) {
        let incoming = match &self.security {
            Some(security) => handshake::accept(incoming, security.clone()),
            None => Box::pin(incoming.map_ok(handshake::in_clear)),
        };
        let router =
            routes.into_axum_router().fallback(async || (StatusCode::NOT_FOUND, "not found\n"));
        (router.layer(from_fn_with_state(Arc::new(self), pass)).into(), incoming)
    }

    /// The caller, unless it is a probe.
    fn admit(&self, request: &Request, remote: &Remote) -> Result<Option<Caller>, Refusal> {
        browser::check_site(request)?;
        if let Some(names) = self.own_names.as_ref().filter(|_| !is_grpc(request)) {
            browser::check_host(request, names)?;
        }
        version::check(request.headers(), "the caller", "the node")?;
        let door = Door::of(request).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "a node serves its gRPC API, and pages by GET")
        })?;
        if matches!(door, Door::Probe | Door::Health) {
            return Ok(None);
        }
        let is_forwarded = door == Door::Api && request.headers().contains_key(FORWARDED);
        let caller = |login, standing| Ok(Some(Caller::new(login, standing, remote.address)));
        let Some(security) = &self.security else {
            let standing = if is_forwarded { Standing::Forwarded } else { Standing::Anonymous };
            return caller(self.anyone.clone(), standing);
        };
        if !remote.is_encrypted {
            return Err(denied("this node needs TLS; use tenures:// or https://").into());
        }
        let refuse_certificate = |error| {
            remote.refused.notify_one();
            Refusal::Unknown(error)
        };
        let subject = remote.certificate.as_ref().map(Result::as_ref).transpose();
        let subject = subject.map_err(|error| refuse_certificate(error.clone()))?;
        if door == Door::Peer || is_forwarded {
            return match subject {
                Some(subject) if subject.is_node => {
                    caller(self.anyone.clone(), Standing::Forwarded)
                }
                _ => Err(denied("only the cluster's own nodes may make this call").into()),
            };
        }
        let login = match (request.headers().get(AUTHORIZATION), subject) {
            (Some(header), _) => {
                let hash = secret_in(header).map(|secret| Credential::hash(&secret));
                hash.and_then(|hash| security.login(&Credential::Secret(hash)))
                    .ok_or_else(|| Refusal::Unknown(denied("the secret belongs to no identity")))?
            }
            // Whoever has a node's key can do anything through the peer service as it is.
            (None, Some(subject)) if subject.is_node => {
                Login::new(Identity::unrestricted(format!("node:{}", subject.name)).into())
            }
            (None, Some(subject)) => {
                security.login(&Credential::Certificate(subject.name.clone())).ok_or_else(|| {
                    let name = &subject.name;
                    refuse_certificate(denied(format!(
                        "the certificate {name:?} belongs to no identity"
                    )))
                })?
            }
            (None, None) => {
                return Err(Refusal::Unknown(denied("this node needs a secret or a certificate")));
            }
        };
        caller(login, Standing::Named)
    }
}

/// A bearer token, or the password of a browser's login.
fn secret_in(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, text) = header.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(text.trim().into());
    }
    let login = base64::engine::general_purpose::STANDARD.decode(text.trim()).ok()?;
    let colon = login.iter().position(|byte| *byte == b':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| login[colon + 1..].trim_ascii().into())
}

async fn pass(State(gate): State<Arc<Gate>>, mut request: Request, next: Next) -> Response {
    let remote = request.extensions_mut().remove::<Arc<Remote>>();
    let remote = remote.expect("the connections are those that `guard` gave");
    let is_grpc = is_grpc(&request);
    let mut response = match gate.admit(&request, &remote) {
        Ok(caller) => {
            if let Some(caller) = caller {
                request.extensions_mut().insert(caller);
            }
            if let Some(security) = gate.security.as_ref().filter(|_| !is_grpc) {
                request.extensions_mut().insert(security.trust().expiry);
            }
            next.run(request).await
        }
        Err(refusal) => {
            let (Refusal::Unknown(error) | Refusal::Other(error)) = &refusal;
            audit::turned_away(remote.address, error);
            if is_grpc { refuse_call(refusal) } else { refuse_page(refusal) }
        }
    };
    version::announce(response.headers_mut());
    if !is_grpc {
        browser::seal(response.headers_mut());
    }
    response
}

fn refuse_call(refusal: Refusal) -> Response {
    match refusal {
        Refusal::Other(error) => Status::from(error),
        Refusal::Unknown(error) => {
            let status = Status::from(error);
            Status::with_metadata(
                Code::Unauthenticated,
                status.message(),
                status.metadata().clone(),
            )
        }
    }
    .into_http()
}

fn refuse_page(refusal: Refusal) -> Response {
    match refusal {
        Refusal::Unknown(error) => {
            let challenge = [(WWW_AUTHENTICATE, "Basic realm=\"Tenure\"")];
            (StatusCode::UNAUTHORIZED, challenge, format!("{error}\n")).into_response()
        }
        Refusal::Other(error) => (StatusCode::FORBIDDEN, format!("{error}\n")).into_response(),
    }
}
