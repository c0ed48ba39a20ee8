//! Compiles `proto/` with protox, so that a build needs no `protoc`.

use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let is_node = env::var_os("CARGO_FEATURE_NODE").is_some();

    // Reflection shows the public API alone.
    let public = protox::compile(["tenure/v1/tenure.proto"], ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("tenure.v1.bin"), public.encode_to_vec())?;

    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        let etcd = protox::compile(["etcd/etcd.proto", "etcd/lock.proto"], ["proto"])?;
        let clients = tonic_prost_build::configure().build_server(false).build_transport(false);
        clients.bytes(".").compile_fds(etcd)?;
    }
    if env::var_os("CARGO_FEATURE_ETCD").is_some() {
        let messages = tonic_prost_build::configure().build_client(false).build_server(false);
        let folder = PathBuf::from(env::var("OUT_DIR")?).join("provider");
        fs::create_dir_all(&folder)?;
        messages.out_dir(folder).compile_fds(protox::compile(["etcd/etcd.proto"], ["proto"])?)?;
    }

    let all = ["tenure/v1/tenure.proto", "tenure/log/v1/log.proto", "tenure/peer/v1/peer.proto"];
    let mut builder = tonic_prost_build::configure()
        .build_server(is_node)
        .build_transport(false)
        .btree_map(".tenure.v1")
        .bytes(".tenure");
    // Inline, these would make every request and event slower to move.
    for field in [
        "AcquireRequest.semaphore",
        "Claim.origin",
        "Claim.terms",
        "Event.kind.waiting",
        "Event.kind.blocked",
        "Event.kind.failed",
        "Event.kind.ended",
    ] {
        builder = builder.boxed(format!(".tenure.v1.{field}"));
    }
    Ok(builder.compile_fds(protox::compile(all, ["proto"])?)?)
}
