//! Wrong credentials, wrong versions, stalled handshakes, and browsers.

use std::convert::Infallible;
use std::process::Command;

use axum::http::Response;
use tenure::provider::{Network, Tcp};
use tenure::{Client, ErrorKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::secured::{Secured, Visitor, denied, eventually};
use crate::support::{Cluster, TENURE, cluster, free_address};

#[test]
fn each_wrong_way_to_call_is_told_why() {
    let (secured, plain) = (Secured::start(3), cluster(1));
    secured.ok("init 127.0.0.1 --out foreign");
    let nodes = secured.url_with("tenures");
    let (ca, secret) = ("ca=ca.crt", "secret_file=clients/client/secret");
    let foreign = "cert=foreign/node-1/node.crt&key=foreign/node-1/node.key";
    for (url, code, cause) in [
        (format!("{nodes}?{ca}"), 77, "needs a secret or a certificate"),
        (format!("{}?{ca}", nodes.replace("//", "//:hunter2@")), 77, "belongs to no identity"),
        (format!("{nodes}?{secret}"), 77, "its certificate was not issued by a trusted CA"),
        (format!("{nodes}?{ca}&{foreign}"), 77, "the caller's certificate was not issued"),
        (secured.url_with("tenure"), 77, "use tenures://"),
        (format!("{}?{ca}&{secret}", plain.url_with("tenures")), 77, "does not speak TLS"),
        (plain.url().replace("//", "//:hunter2@"), 2, "tenure:// is not encrypted"),
        (format!("{}?{ca}", plain.url()), 2, "tenure:// is not encrypted"),
        (nodes.replace("//", "//hunter2@"), 2, "write tenures://:SECRET@HOST"),
        (format!("{nodes}?ca=absent"), 2, "cannot read \"absent\""),
        (format!("{nodes}?ca=ca.key"), 2, "has no PEM certificate"),
        (format!("{nodes}?secret_file=ca.crt"), 2, "a secret is one word"),
        (format!("{nodes}?cert=ca.crt"), 2, "go together"),
    ] {
        for command in ["status", "run k -- true"] {
            let output = secured.run(&format!("--url {url} {command}"));
            let said = String::from_utf8_lossy(&output.stderr);
            let is_clear = said.contains(cause) && !said.contains("hunter2");
            assert!(output.status.code() == Some(code) && is_clear, "{url}: {output:?}");
        }
    }
}

#[tokio::test]
async fn credentials_come_from_the_url_the_builder_or_variables() {
    let cluster = Secured::start(1);
    cluster.add_identities(&["ann --role client --certificate"]).await;
    let (url, ca) = (cluster.url_with("tenures"), cluster.path("ca.crt"));
    let secret = cluster.read("clients/client/secret");
    let [cert, key] = ["crt", "key"].map(|it| cluster.path(&format!("clients/ann/client.{it}")));
    let by_certificate = format!("{url}?cert={}&key={}", cert.display(), key.display());
    for (builder, identity) in [
        (Client::builder(&url).secret(&secret), "client"),
        (Client::builder(&url).secret_file(cluster.path("clients/viewer/secret")), "viewer"),
        (Client::builder(&url).tls_certificate(&cert, &key), "ann"),
        (
            Client::builder(url.replace("//", &format!("//:{}@", secret.trim()))).secret("x"),
            "client",
        ),
        (Client::builder(by_certificate).secret(&secret), "ann"),
    ] {
        let client = builder.tls_ca(&ca).connect().await.unwrap();
        denied(client.revoke("k").await, &format!("the identity {identity:?}"));
    }
    let mut revoke = Command::new(TENURE);
    revoke.args(["revoke", "k", "--config"]).arg(cluster.path("clients/admin/tenure.toml"));
    let output = revoke.env("TENURE_SECRET", &secret).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("the identity \"client\""));
}

#[tokio::test]
async fn a_peer_from_another_ca_is_named_and_does_not_keep_clients_out() {
    let mut cluster = Secured::start(3);
    let addresses: Vec<_> = cluster.iter().map(|node| node.address.as_str()).collect();
    cluster.ok(&format!("init {} --out foreign", addresses.join(" ")));
    cluster[0].kill();
    let mut serve = Command::new(TENURE);
    serve.arg("serve").arg("--config").arg(cluster.path("foreign/node-1/tenure.toml"));
    cluster[0].command = serve;
    cluster[0].start();

    let complaint = format!("at {}: its certificate was not issued", cluster[0].address);
    eventually(async || cluster.iter().any(|node| node.log().contains(&complaint))).await;
    cluster.client("client").await.lock("k").await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn stalled_handshakes_keep_nobody_out_and_are_dropped() {
    let cluster = Secured::start(1);
    let mut stalled = Vec::new();
    for start in [&b""[..], b"\x16", b"\x16\x03\x01\x02\x00\x01"].repeat(20) {
        let mut connection = TcpStream::connect(&cluster[0].address).await.unwrap();
        connection.write_all(start).await.unwrap();
        stalled.push(connection);
    }
    cluster.client("client").await.lock("k").await.unwrap().release().await.unwrap();
    let is_open = |it: &TcpStream| it.try_read(&mut [0]).is_err();
    assert!(stalled.iter().all(is_open));
    for mut connection in stalled {
        assert_eq!(connection.read(&mut [0]).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_foreign_page_cannot_use_a_node_on_loopback() {
    let cluster = cluster(1);
    let (address, browser) = (&cluster[0].address, Visitor::default());
    let port = address.rsplit(':').next().unwrap();
    for (host, headers, status) in [
        ("127.0.0.1", "", 200),
        ("LOCALHOST", "Sec-Fetch-Site: same-origin\r\n", 200),
        ("[::1]", &*format!("Origin: http://[::1]:{port}\r\n"), 200),
        ("localhost", "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Dest: document\r\n", 200),
        ("rebound.example", "Sec-Fetch-Site: same-origin\r\n", 403),
        ("localhost.rebound.example", "", 403),
        ("localhost", "Origin: http://other.example\r\n", 403),
        ("localhost", "Origin: http://localhost:1\r\n", 403),
        ("localhost", "Origin: null\r\n", 403),
        ("localhost", "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Dest: script\r\n", 403),
        ("localhost", "Sec-Fetch-Site: same-site\r\nSec-Fetch-Dest: iframe\r\n", 403),
    ] {
        let head = format!("GET /api/cluster HTTP/1.1\r\nHost: {host}:{port}\r\n{headers}");
        let (got, answer) = browser.send(address, &head).await;
        assert_eq!(got, status, "{head}");
        assert!(answer.contains("x-frame-options: DENY") && !answer.contains("access-control"));
    }
    // A form can post any bytes, even from a browser that sends no Origin.
    for content_type in ["text/plain", "application/grpc"] {
        for path in ["/tenure.v1.Tenure/Revoke", "/tenure.peer.v1.Peer/Elect"] {
            let head = format!("POST {path} HTTP/1.1\r\nHost: {address}\r\n");
            let head = format!("{head}Content-Type: {content_type}\r\n");
            assert_eq!(browser.send(address, &head).await.0, 403, "{head}");
        }
    }
}

#[tokio::test]
async fn a_node_refuses_a_version_that_it_does_not_speak() {
    let cluster = cluster(1);
    let visitor = Visitor::default();
    let channel = visitor.channel(&cluster[0].address);
    for path in ["/tenure.v1.Tenure/Status", "/tenure.peer.v1.Peer/Introduce"] {
        for (version, refusal) in [
            ("1", ""),
            ("1-7", ""),
            ("2-3", "the caller speaks protocol 2-3, and the node speaks 1; upgrade the node"),
            ("0", "the caller speaks protocol 0, and the node speaks 1; upgrade the caller"),
            ("3-1", "the header tenure-protocol is malformed; write it like 1 or 1-2"),
        ] {
            let answer = visitor.call(&channel, path, &[("tenure-protocol", version)], &[]).await;
            let status = tonic::Status::from_header_map(&answer);
            assert_eq!(status.as_ref().map_or("", |status| status.message()), refusal);
            assert_eq!(answer["tenure-protocol"], "1");
        }
    }
}

#[tokio::test]
async fn clients_and_peers_refuse_a_node_of_a_later_version() {
    let (address, incoming) = Tcp.listen(&free_address()).await.unwrap();
    let later = tower::service_fn(async |request: axum::http::Request<tonic::body::Body>| {
        assert_eq!(request.headers()["tenure-protocol"], "1");
        let answer = Response::builder().header("tenure-protocol", "2-3");
        Ok::<_, Infallible>(answer.body(tonic::body::Body::empty()).unwrap())
    });
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(later, incoming));
    let cause = "the node speaks protocol 2-3, and the caller speaks 1; upgrade the caller";

    let error = Client::connect(format!("tenure://{address}")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause), "{error}");

    let mut cluster = Cluster::plan(TENURE, 0);
    let mut serve = Command::new(TENURE);
    let (own, dir) = (free_address(), cluster.data_dir(0));
    serve.args(["serve", "--id=1", &format!("--peers=1={own},2={address}"), "--dir"]).arg(dir);
    cluster.add(own, serve).start();
    eventually(async || cluster[0].log().contains(cause)).await;
}
