//! `tenure init` and `tenure issue`, and what a node makes of their files.

use std::fs;

use crate::cli_shell::Shell;
use crate::support::free_address;

/// Every file's name and contents.
const SNAPSHOT: &str = "find . -type f -path '*/*/*' ! -path './.tmp*' | sort | xargs cksum";

#[test]
fn init_writes_private_files_and_overwrites_nothing() {
    let shell = Shell::offline();
    let made = shell.json("umask 0; tenure init A.example 10.0.0.2:9 fd00::3 --out c --json");
    let addresses = made["nodes"].as_array().unwrap().iter().map(|node| &node["address"]);
    assert!(addresses.eq(["a.example:7420", "10.0.0.2:9", "[fd00::3]:7420"].iter()));
    assert_eq!(shell.ok("find c -perm /077 ! -name '*.crt'; find c -perm /033"), "");
    assert_eq!(
        shell.ok("ls c/node-2 | xargs"),
        "ca.crt identities.toml node.crt node.key tenure.toml"
    );
    assert_eq!(shell.ok("grep -rlF $(cat c/clients/admin/secret) c"), "c/clients/admin/secret");
    shell.ok("tenure issue renewal c/node-1/node.crt --from c; tenure init h --out other");

    let before = shell.ok(SNAPSHOT);
    for (command, cause) in [
        ("init h --out c", "is never overwritten"),
        ("init h --out c/ca.key", "is never overwritten"),
        ("init h H:7420", "is named twice"),
        ("init 0.0.0.0", "peers cannot find"),
        ("init h:0", "peers cannot find"),
        ("init 'a\"b'", "neither a host name"),
        ("init h --san 'a b'", "neither a host name"),
        ("init a b c d e f g h i j", "it takes 1 to 9"),
        ("issue node 1 h --from c", "is never overwritten"),
        ("issue node 4 h", "has no ca.key; pass --from"),
        ("issue identity Admin --role viewer --from c --out x", "already has the identity"),
        ("issue identity x --role viewer --from c --out c/node-1", "is never overwritten"),
        ("issue identity ../x --role viewer --from c", "letters, digits"),
        ("issue identity x --role root --from c", "not viewer, client or admin"),
        ("issue renewal c/node-1/node.crt --from c", "is never overwritten"),
        ("issue renewal other/node-1/node.crt --from c", "from this CA"),
        ("issue renewal c/ca.crt --from c", "from this CA"),
    ] {
        shell.fails(&format!("tenure {command}"), 2, cause);
    }
    assert_eq!(shell.ok(SNAPSHOT), before);

    shell.ok(r#"tenure issue identity x --role client --prefix 'é"\ ]' --from c"#);
    shell.ok("for n in 1 2 3; do cmp c/identities.toml c/node-$n/identities.toml || exit; done");
}

#[test]
fn a_folder_works_wherever_it_is_moved() {
    let shell = Shell::offline();
    shell.ok(&format!("tenure init {}", free_address().replace("127.0.0.1", "localhost")));
    shell.ok("mv tenure-cluster/node-1 'a node'; mv tenure-cluster/clients/client me; rm -r ten*");
    let node = shell.spawn("exec tenure serve --config 'a node/tenure.toml'");
    node.says("leads");
    // The command is given the credentials, and may change its folder.
    let check = "sh -c 'cd /; tenure check k $TENURE_FENCING_TOKEN'";
    shell.ok(&format!("unset TENURE_URL; tenure --config me/tenure.toml run k -- {check}"));
    assert!(shell.path("a node/data").is_dir());
}

#[test]
fn a_node_does_not_start_on_files_that_would_not_work() {
    let shell = Shell::offline();
    shell.ok(&format!("tenure init {} --out c; tenure init h --out other", free_address()));
    shell.ok("tenure issue identity ann --role admin --certificate --from c");
    let ann = "TENURE_TLS_CERT=c/clients/ann/client.crt TENURE_TLS_KEY=c/clients/ann/client.key";
    for (variables, cause) in [
        (ann, "is not a node's"),
        ("TENURE_TLS_CA=other/ca.crt", "was not issued by a trusted CA"),
        ("TENURE_TLS_KEY=c/ca.key", "is not the key of"),
        ("TENURE_TLS_KEY=c/ca.crt", "cannot read a private key"),
        ("TENURE_ADVERTISE=127.0.0.9:1", "not valid for name \"127.0.0.9\""),
        ("TENURE_IDENTITIES=absent.toml", "cannot read \"absent.toml\""),
        ("TENURE_IDENTITIES=c/cluster.toml", "unknown key \"peers\""),
    ] {
        shell.fails(&format!("{variables} tenure serve --config c/node-1/tenure.toml"), 2, cause);
    }
    assert!(!fs::exists(shell.path("c/node-1/data")).unwrap());
    shell.fails("TENURE_TLS_CA=c/ca.crt tenure serve", 2, "needs tls_cert, tls_key, identities");
    shell.fails("tenure serve --log-format xml", 2, "--log-format: \"xml\" is neither");

    let ran =
        shell.fails("TENURE_LOG_FORMAT=json tenure serve --listen 0.0.0.0:1", 2, "--insecure");
    let line: serde_json::Value = serde_json::from_str(&ran.err).unwrap();
    assert!(line["level"] == "ERROR" && line["timestamp"].is_string(), "{line}");
}
