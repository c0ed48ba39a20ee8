//! A secured cluster, and ways to call it that take nothing for granted.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;

use hyper_util::rt::TokioIo;
use tenure::provider::Io;
use tenure::wire::pb::tenure_client::TenureClient;
use tenure::{Client, ClientBuilder, Config, ErrorKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use tonic::codegen::InterceptedService;
use tonic::service::Interceptor;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use crate::support::{Cluster, PATIENCE, TENURE, wait_for};

pub struct Secured(Cluster);

impl Deref for Secured {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0
    }
}

impl DerefMut for Secured {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.0
    }
}

impl Secured {
    pub fn start(size: usize) -> Self {
        Self(Cluster::start_secured(TENURE, size))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn follower(&self) -> usize {
        (self.leader() + 1) % self.len()
    }

    /// Runs `tenure` in the folder that `init` wrote.
    pub fn run(&self, words: &str) -> Output {
        Command::new(TENURE).args(words.split(' ')).current_dir(self.folder()).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        let output = self.run(words);
        assert!(output.status.success(), "{words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Makes `change`, and waits until each node has logged `news` once more.
    pub fn until_logged(&self, news: &str, change: impl FnOnce()) {
        let count = |index: usize| self[index].log().matches(news).count();
        let before: Vec<_> = (0..self.len()).map(count).collect();
        change();
        wait_for(news, || (0..self.len()).all(|index| count(index) > before[index]).then_some(()));
    }

    /// Runs `tenure issue identity` with each of `all`, and waits until the nodes know the last.
    pub async fn add_identities(&self, all: &[&str]) {
        all.iter().for_each(|words| _ = self.ok(&format!("issue identity {words} --from .")));
        let last = self.visitor(all.last().unwrap().split(' ').next().unwrap());
        for node in self.iter() {
            eventually(async || last.get(&node.address, "/", "").await.0 != 401).await;
        }
    }

    pub fn write_identities(&self, text: &str) {
        for id in 1..=self.len() {
            fs::write(self.path(&format!("node-{id}/identities.toml")), text).unwrap();
        }
    }

    pub fn builder(&self, identity: &str) -> ClientBuilder {
        let settings = self.path(&format!("clients/{identity}/tenure.toml"));
        Config::from_file(settings).unwrap().client().connect_timeout(PATIENCE)
    }

    pub async fn client(&self, identity: &str) -> Client {
        self.builder(identity).connect().await.unwrap()
    }

    /// One who trusts the CA, and has no credentials.
    pub fn stranger(&self) -> Visitor {
        Visitor { ca: Some(self.path("ca.crt")), ..Visitor::default() }
    }

    pub fn visitor(&self, identity: &str) -> Visitor {
        let folder = self.path(&format!("clients/{identity}"));
        match fs::read_to_string(folder.join("secret")) {
            Ok(secret) => self.stranger().with(&format!("Bearer {}", secret.trim())),
            Err(_) => self.stranger().showing(&folder.join("client")),
        }
    }

    pub fn node(&self, id: u64) -> Visitor {
        self.stranger().showing(&self.path(&format!("node-{id}/node")))
    }
}

/// A caller that is not Tenure's own client. By default it uses no TLS.
#[derive(Clone, Default)]
pub struct Visitor {
    pub ca: Option<PathBuf>,
    pub authorization: Option<String>,
    /// A certificate and a key.
    pub shown: Option<(PathBuf, PathBuf)>,
}

pub type Api = TenureClient<InterceptedService<Channel, Visitor>>;

impl Interceptor for Visitor {
    fn call(&mut self, mut call: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        if let Some(authorization) = &self.authorization {
            call.metadata_mut().insert("authorization", authorization.parse().unwrap());
        }
        Ok(call)
    }
}

impl Visitor {
    pub fn with(self, authorization: &str) -> Self {
        Self { authorization: Some(authorization.into()), ..self }
    }

    /// With `stem.crt` and `stem.key`.
    pub fn showing(self, stem: &Path) -> Self {
        Self { shown: Some((stem.with_extension("crt"), stem.with_extension("key"))), ..self }
    }

    /// A connection, and the certificate that the node showed on it.
    pub async fn dial(&self, address: &str) -> (Box<dyn Io>, Option<CertificateDer<'static>>) {
        let tcp = TcpStream::connect(address).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        let Some(ca) = &self.ca else { return (Box::new(tcp), None) };
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
        #[allow(deprecated)]
        let provider = Arc::new(crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider.clone());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_root_certificates(roots);
        let config = match &self.shown {
            None => builder.with_no_client_auth(),
            Some((cert, key)) => {
                let key = PrivateKeyDer::from_pem_file(key).unwrap();
                let key = provider.key_provider.load_private_key(key).unwrap();
                let own =
                    CertifiedKey::new(vec![CertificateDer::from_pem_file(cert).unwrap()], key);
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)))
            }
        };
        let connector = TlsConnector::from(Arc::new(config));
        let tls = connector.connect("localhost".try_into().unwrap(), tcp).await.unwrap();
        let shown = tls.get_ref().1.peer_certificates().map(|chain| chain[0].clone());
        (Box::new(tls), shown)
    }

    pub fn channel(&self, address: &str) -> Channel {
        let (this, address) = (self.clone(), address.to_owned());
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let (this, address) = (this.clone(), address.clone());
            async move { std::io::Result::Ok(TokioIo::new(this.dial(&address).await.0)) }
        }))
    }

    pub fn api(&self, address: &str) -> Api {
        TenureClient::with_interceptor(self.channel(address), self.clone())
    }

    /// Calls `path` with one encoded `message`, and gives the headers of the answer.
    pub async fn call(
        &self,
        channel: &Channel,
        path: &str,
        headers: &[(&str, &str)],
        message: &[u8],
    ) -> axum::http::HeaderMap {
        let mut request =
            axum::http::Request::post(path).header("content-type", "application/grpc");
        let authorization = self.authorization.as_deref().map(|value| ("authorization", value));
        for (name, value) in headers.iter().chain(&authorization) {
            request = request.header(*name, *value);
        }
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
        let request = request.body(tonic::body::Body::new(axum::body::Body::from(framed)));
        channel.clone().oneshot(request.unwrap()).await.unwrap().headers().clone()
    }

    /// The status, and the whole answer, of an HTTP/1.1 GET. Each of `headers` ends in CRLF.
    pub async fn get(&self, address: &str, path: &str, headers: &str) -> (u16, String) {
        self.send(address, &format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n{headers}")).await
    }

    /// The same for any request. The status is 0 if no answer came.
    pub async fn send(&self, address: &str, head: &str) -> (u16, String) {
        let login = self.authorization.iter().map(|it| format!("Authorization: {it}\r\n"));
        let request = format!("{head}{}Connection: close\r\n\r\n", login.collect::<String>());
        let (mut io, mut answer) = (self.dial(address).await.0, Vec::new());
        if io.write_all(request.as_bytes()).await.is_ok() {
            _ = io.read_to_end(&mut answer).await;
        }
        let answer = String::from_utf8_lossy(&answer).into_owned();
        (answer.split(' ').nth(1).map_or(0, |status| status.parse().unwrap()), answer)
    }
}

pub async fn eventually(holds: impl AsyncFn() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.expect("it never came to hold");
}

/// Asserts a refusal that says `cause`.
#[track_caller]
pub fn denied<T>(outcome: Result<T, impl Into<tenure::Error>>, cause: &str) {
    let error = outcome.err().expect("it was allowed").into();
    assert!(error.kind() == ErrorKind::Denied && error.to_string().contains(cause), "{error:?}");
}
