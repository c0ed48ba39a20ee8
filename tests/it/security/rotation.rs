//! Certificates and identities that change while the nodes run.

use std::fs;
use std::process::Command;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use tenure::wire::pb;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::secured::{Secured, denied, eventually};
use crate::support::{TENURE, free_address, wait_for};

#[tokio::test]
async fn a_renewed_certificate_takes_over_and_a_bad_one_does_not() {
    let mut cluster = Secured::start(3);
    let client = cluster.client("client").await;
    let held = client.lock("held").await.unwrap();
    let file = |id, name: &str| cluster.path(&format!("node-{id}/{name}"));
    let shown =
        async |id: usize| cluster.stranger().dial(&cluster[id - 1].address).await.1.unwrap();
    let old = shown(1).await;
    for id in 1..=3 {
        cluster.ok(&format!("issue renewal node-{id}/node.crt --from ."));
    }

    // Cut short, another key's, and missing.
    let good = cluster.read("node-1/node.crt");
    cluster.until_logged("keeping the earlier certificates", || {
        fs::write(file(1, "node.crt"), &good[..200]).unwrap();
        fs::write(file(2, "node.crt"), &good).unwrap();
        fs::remove_file(file(3, "node.crt")).unwrap();
    });
    assert!(cluster[1].log().contains("is not the key of"));
    assert_eq!(shown(1).await, old);

    cluster.until_logged("reloaded the certificates", || {
        (1..=3).for_each(|id| fs::rename(file(id, "node.crt.new"), file(id, "node.crt")).unwrap());
    });
    for id in 1..=3 {
        assert_eq!(shown(id).await, CertificateDer::from_pem_file(file(id, "node.crt")).unwrap());
    }
    assert_ne!(shown(1).await, old);
    // Peers that dial anew take each other's new certificates.
    let leader = cluster.leader();
    cluster[leader].kill();
    cluster[leader].start();
    cluster.wait_until_whole();
    assert!(held.is_held() && client.check("held", held.token()).await.unwrap());
}

#[tokio::test]
async fn a_cluster_moves_to_another_ca_without_a_restart() {
    let mut cluster = Secured::start(3);
    let addresses: Vec<_> = cluster.iter().map(|node| node.address.as_str()).collect();
    cluster.ok(&format!("init {} --out next", addresses.join(",")));
    cluster.add_identities(&["old --role viewer --certificate"]).await;
    let client = cluster.client("client").await;
    let held = client.lock("held").await.unwrap();
    let mut api = cluster.visitor("old").api(&cluster[0].address);
    let mut watch = api.watch(pb::WatchRequest::default()).await.unwrap().into_inner();
    watch.message().await.unwrap();

    let trust = |bundle: String| {
        cluster.until_logged("reloaded the certificates", || {
            for folder in ["clients/admin", "clients/client", "node-1", "node-2", "node-3"] {
                fs::write(cluster.path(folder).join("ca.crt"), &bundle).unwrap();
            }
        });
    };
    trust(cluster.read("next/ca.crt") + &cluster.read("ca.crt"));
    cluster.until_logged("reloaded the certificates", || {
        for name in (1..=3).flat_map(|id| ["crt", "key"].map(|it| format!("node-{id}/node.{it}"))) {
            fs::copy(cluster.path("next").join(&name), cluster.path(&name)).unwrap();
        }
    });
    trust(cluster.read("next/ca.crt"));

    watch.message().await.unwrap_err();
    let leader = cluster.leader();
    cluster[leader].kill();
    client.lock("next").wait_forever().await.unwrap().release().await.unwrap();
    assert!(held.is_held());
}

#[tokio::test]
async fn a_removed_identity_loses_its_streams_and_nobody_else_does() {
    let cluster = Secured::start(3);
    let without = cluster.read("identities.toml");
    cluster.add_identities(&["ann --role client"]).await;
    let (ann, other) = (cluster.client("ann").await, cluster.client("client").await);
    let (hers, held) = (ann.lock("hers").await.unwrap(), other.lock("held").await.unwrap());
    let mut her_watch = ann.watch("quiet").await.unwrap();
    let mut watch = other.watch("later").await.unwrap();
    let mut api = cluster.visitor("ann").api(&cluster[cluster.follower()].address);
    let (keys, long) = (vec!["held".into()], Some(600_000));
    let request = pb::AcquireRequest { keys, lease_ms: long, wait_ms: long, ..Default::default() };
    let waiting = tokio::spawn(async move { api.acquire(request).await });
    eventually(async || other.show("held").await.unwrap()[0].waiter_count == 1).await;

    for bad in ["", "[identities.ann]\nrole = 'root'"] {
        cluster.until_logged("keeping the earlier identities", || cluster.write_identities(bad));
    }
    assert!(ann.check("hers", hers.token()).await.unwrap());

    cluster.until_logged("reloaded the identities", || cluster.write_identities(&without));
    her_watch.next().await.unwrap().unwrap_err();
    waiting.await.unwrap().unwrap_err();
    hers.lost().await;
    denied(ann.lock("more").await, "the secret belongs to no identity");
    let _later = other.lock("later").await.unwrap();
    assert_eq!(watch.next().await.unwrap().unwrap().key.as_str(), "later");
    assert!(held.is_held());
}

#[tokio::test]
async fn a_client_keeps_its_guards_through_a_new_secret_and_new_rights() {
    let cluster = Secured::start(1);
    let client = cluster.client("client").await;
    let held = client.lock("a:held").await.unwrap();
    let secret = "a-secret-that-someone-made-up";
    let hash = ring::digest::digest(&ring::digest::SHA256, secret.as_bytes());
    let hash: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let list = cluster.read("identities.toml");
    let old = list.split("[identities.client]").nth(1).unwrap().split('"').nth(3).unwrap();
    let with = |hashes: String| {
        let list = list.replace(&format!("\"{old}\""), &hashes);
        cluster.until_logged("reloaded the identities", || cluster.write_identities(&list));
    };

    with(format!("['{old}', '{hash}']"));
    // As an editor on Windows saves it.
    fs::write(cluster.path("clients/client/secret"), format!("\u{feff}{secret}\r\n")).unwrap();
    with(format!("['{old}', '{hash}']\n# A client reads its file no more than once a second."));
    with(format!("'{hash}'\nprefixes = ['a:']"));

    denied(client.lock("b:new").await, "its keys start with");
    client.lock("a:new").await.unwrap().release().await.unwrap();
    assert!(held.is_held());
}

#[tokio::test]
async fn a_certificate_counts_only_while_it_lasts_and_only_with_its_key() {
    let cluster = Secured::start(1);
    cluster.add_identities(&["ann --role client --certificate"]).await;
    let address = &cluster[0].address;
    let mut stolen = cluster.node(1);
    stolen.shown.as_mut().unwrap().1 = cluster.path("clients/ann/client.key");
    assert_eq!(stolen.get(address, "/healthz", "").await.0, 0);

    let list = cluster.read("identities.toml");
    let key = |name| KeyPair::from_pem(&cluster.read(name)).unwrap();
    let issuer = Issuer::from_ca_cert_pem(&cluster.read("ca.crt"), key("ca.key")).unwrap();
    let issue = |name: &str, life| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + now + Duration::from_secs(life);
        let certificate = params.signed_by(&key("clients/ann/client.key"), &issuer).unwrap();
        fs::write(cluster.path("clients/ann/client.crt"), certificate.pem()).unwrap();
    };
    issue("admin", 3600);
    let client = cluster.builder("ann").build().unwrap();
    denied(client.status().await, "the certificate \"admin\" belongs to no identity");
    // The same client gets in once it has a better one.
    let name = list.rsplit('"').nth(1).unwrap();
    issue(name, 3600);
    eventually(async || client.status().await.is_ok()).await;

    issue(name, 5);
    let mut api = cluster.visitor("ann").api(address);
    let mut watch = api.watch(pb::WatchRequest::default()).await.unwrap().into_inner();
    watch.message().await.unwrap();
    watch.message().await.unwrap_err();
    denied(cluster.builder("ann").connect().await, "certificate has expired");
    cluster.ok("issue renewal clients/ann/client.crt --from . --out renewed");
    fs::rename(cluster.path("renewed"), cluster.path("clients/ann/client.crt")).unwrap();
    cluster.client("ann").await;
}

#[tokio::test]
async fn a_further_node_joins_and_is_shut_out_again() {
    let mut cluster = Secured::start(1);
    cluster[0].terminate();
    cluster[0].command.arg("--join");
    cluster[0].start();
    cluster.leader();
    let address = free_address();
    cluster.ok(&format!("issue node 2 {address} --from ."));
    let mut serve = Command::new(TENURE);
    serve.arg("serve").arg("--config").arg(cluster.path("node-2/tenure.toml"));
    cluster.add(address.clone(), serve).start();
    wait_for("node 2 to listen", || cluster[1].log().contains("listens").then_some(()));
    cluster.ok(&format!("member add 2 {address} --config clients/admin/tenure.toml"));
    cluster.wait_until_whole();
    cluster.add_identities(&["late --role viewer"]).await;
    assert!(cluster.read("clients/late/tenure.toml").contains(&address));
    cluster.ok("member remove 2 --config node-1/tenure.toml");

    let mut api = cluster.node(2).api(&cluster[0].address);
    let mut watch = api.watch(pb::WatchRequest::default()).await.unwrap().into_inner();
    watch.message().await.unwrap();
    let certificate = CertificateDer::from_pem_file(cluster.path("node-2/node.crt")).unwrap();
    let (_, parsed) = x509_parser::parse_x509_certificate(&certificate).unwrap();
    let name = parsed.subject().iter_common_name().next().unwrap().as_str().unwrap();
    let list = format!("refused_nodes = ['{name}']\n{}", cluster.read("identities.toml"));
    cluster.until_logged("reloaded the identities", || cluster.write_identities(&list));
    watch.message().await.unwrap_err();
    let mut api = cluster.node(2).api(&cluster[0].address);
    denied(api.status(pb::StatusRequest {}).await, "is in refused_nodes");
}
