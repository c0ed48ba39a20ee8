//! Backups, restoring and recovering, and the files that this format's first release wrote.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tenure::model::ReservationState;
use tenure::{Client, ErrorKind, Node, NodeConfig, Recovery, SemaphoreLimits};

use crate::cli_shell::Shell;
use crate::members::serve;
use crate::support::{Cluster, PATIENCE, TENURE, wait_for};

const HOUR: Duration = Duration::from_secs(3600);

async fn start(dir: &Path) -> Node {
    let config = NodeConfig { dir: dir.into(), listen: "127.0.0.1:0".into(), ..Default::default() };
    let node = Node::start(config).await.unwrap();
    node.ready().await.unwrap();
    node
}

async fn backup(client: &Client) -> Vec<u8> {
    let chunks = client.backup().await.unwrap().chunks;
    futures_util::TryStreamExt::try_collect::<Vec<_>>(chunks).await.unwrap().concat()
}

#[test]
fn a_backup_is_restored_and_grown_with_its_data_and_rising_tokens() {
    let shell = Shell::with_cluster(3);
    let claim = shell.json("tenure acquire report --lease 1h --json");
    shell.ok("tenure stock add sku=5 && tenure stock reserve sku=2 --id order");
    let holder = shell.spawn("exec tenure run tied -- sh -c 'echo holding >&2; exec sleep 600'");
    holder.says("holding");
    shell.ok("tenure backup saved");
    assert_eq!(shell.path("saved").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    shell.fails("tenure backup saved", 2, "--force");
    let old = shell.json("tenure status --json");
    let floor = claim["token"].as_u64().unwrap() + 1_000_000_000_000;

    let mut new = Cluster::plan(TENURE, 0);
    let dir = new.dir().join("7");
    let restore = format!("tenure restore saved --dir {} --id 7 --json", dir.display());
    let restored = shell.json(&format!("{restore} --no-wait --token-floor {floor}"));
    assert_eq!(restored["claims"], 1);
    assert_ne!(restored["cluster"], old["cluster"]);
    assert!(restored["source"].as_str().unwrap().contains(old["cluster"].as_str().unwrap()));
    shell.fails(&restore, 2, "pass an empty --dir");

    let first = serve(&mut new, "7", "--id 7 --join");
    for id in ["8", "9"] {
        let address = serve(&mut new, id, &format!("--id {id} --join"));
        shell.ok(&format!("tenure --url tenure://{first} member add {id} {address}"));
    }
    new[0].kill();
    new.leader();
    let tenure = format!("tenure --url {}", new.url());
    shell.fails(&format!("{tenure} acquire -n report --lease 1m"), 75, "report");
    shell.ok(&format!("{tenure} release {}", claim["handle"].as_str().unwrap()));
    shell.ok(&format!("{tenure} stock confirm order"));
    assert_eq!(shell.json(&format!("{tenure} stock get sku --json"))["available"], 3);
    let next = shell.json(&format!("{tenure} acquire -n tied report --lease 1m --json"));
    assert!(next["token"].as_u64().unwrap() > floor);
}

#[tokio::test]
async fn a_restored_cluster_grants_nothing_while_a_forgotten_guard_may_hold() {
    let root = tempfile::tempdir().unwrap();
    let old = start(&root.path().join("old")).await;
    let pause = |name: &str, backup: &[u8]| {
        Recovery::new(root.path().join(name)).restore(1, backup).unwrap().pause
    };
    assert!(pause("by ttl", &backup(&old.client()).await) > Duration::from_secs(303));
    let kept = old.client().lock("kept").lease(HOUR).detached().await.unwrap();
    let gone = old.client().lock("gone").lease(HOUR).detached().await.unwrap();
    old.client().extend(gone.handle(), 5 * HOUR).await.unwrap();
    old.client().release(gone.handle()).await.unwrap();
    let saved = backup(&old.client()).await;
    let forgotten = old.client().lock("forgotten").await.unwrap();
    assert!(pause("by lease", &saved) > (5 * HOUR).mul_f64(1.01));

    // The pause is in the state, so it outlasts a restart.
    for _ in 0..2 {
        let new = start(&root.path().join("by lease")).await;
        let client = new.client();
        let refusal = client.try_lock("forgotten").await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert!(refusal.to_string().contains("grants nothing for another 5h"), "{refusal}");
        client.semaphore("permits", 1).await.unwrap_err();
        client.extend(kept.handle(), HOUR).await.unwrap_err();
        client.stock().set([("recounted", 1)]).await.unwrap();
        let sale = client.stock().reserve([("recounted", 1)]).await;
        assert_eq!(sale.unwrap_err().kind(), ErrorKind::Unavailable);
        assert!(forgotten.is_held());
        new.shutdown().await.unwrap();
    }

    let mut brief = Recovery::new(root.path().join("brief"));
    brief.pause = Some(Duration::from_millis(300));
    brief.restore(1, &saved[..]).unwrap();
    let new = start(&brief.dir).await;
    let granted = async {
        loop {
            if let Ok(guard) = new.client().lock("forgotten").await {
                return guard.token();
            }
        }
    };
    assert!(tokio::time::timeout(PATIENCE, granted).await.unwrap() > forgotten.token());
}

#[tokio::test]
async fn a_truncated_damaged_foreign_or_newer_backup_is_refused_and_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let node = start(&root.path().join("old")).await;
    node.client().stock().add([("sku", 5)]).await.unwrap();
    let sound = backup(&node.client()).await;
    let recovery = Recovery::new(root.path().join("new"));
    let refusal = |bytes: &[u8]| recovery.restore(1, bytes).unwrap_err().to_string();
    for at in 0..sound.len() {
        let mut flipped = sound.clone();
        flipped[at] ^= 1;
        let cause = if at < 16 { "backup" } else { "truncated or damaged" };
        assert!(refusal(&sound[..at]).contains(cause) && refusal(&flipped).contains(cause), "{at}");
    }
    assert!(refusal(b"REDIS0011\xfa\tredis-ver").contains("not a backup"));
    assert!(refusal(&[b"tenure-backup 2\n", &sound[16..]].concat()).contains("has format 2"));
    assert!(recovery.recover().unwrap_err().to_string().contains("not a node's data directory"));
    assert!(!recovery.dir.exists());
}

#[test]
fn a_survivor_is_recovered_and_serves_only_once_no_peer_holds_the_old_cluster() {
    let mut shell = Shell::with_cluster(3);
    shell.ok("tenure member lead 2 && tenure stock add sku=5");
    let claim = shell.json("tenure acquire report --lease 1h --json");
    let dir = shell.cluster.as_ref().unwrap().data_dir(1);
    let recover = format!("tenure recover --dir {} --json", dir.display());
    shell.fails(&recover, 2, "in use by another node");
    shell.cluster.as_mut().unwrap().iter_mut().for_each(|node| node.kill());
    assert!(shell.json(&recover)["pause_ms"].as_u64().unwrap() > 3_600_000);
    assert_eq!(shell.json(&format!("{recover} --no-wait"))["node"], 2);

    let cluster = shell.cluster.as_mut().unwrap();
    fs::remove_dir_all(cluster.data_dir(0)).unwrap();
    cluster.iter_mut().for_each(|node| node.start());
    wait_for("it to say why", || cluster[1].log().contains("is in another").then_some(()));
    assert_eq!(cluster.status(), None);
    cluster[2].kill();
    fs::remove_dir_all(cluster.data_dir(2)).unwrap();
    cluster[2].start();
    assert_eq!(cluster.leader(), 1);

    for (id, address) in [0, 2].map(|node| (node + 1, cluster[node].address.clone())) {
        shell.ok(&format!("tenure member add {id} {address}"));
    }
    shell.ok("tenure member lead 3");
    shell.ok(&format!("tenure check report {}", claim["token"]));
    assert_eq!(shell.json("tenure stock get sku --json")["available"], 5);
}

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// What every fixture holds, in its checkpoint and again in its log.
async fn has_the_fixtures_state(client: &Client) {
    for part in ["checkpoint", "log"] {
        let key = |name: &str| format!("{part}:{name}");
        let lock = &client.show(key("lock")).await.unwrap()[0].holders[0];
        assert_eq!((lock.label.as_deref(), lock.detached), (Some("fixture"), true));
        assert!(client.lock(key("free")).await.unwrap().token() > lock.token);
        let semaphore = client.semaphore_info(key("semaphore")).await.unwrap();
        assert_eq!(semaphore.limits, Some(SemaphoreLimits { capacity: 7, ..Default::default() }));
        assert_eq!((semaphore.tenants[0].0.as_str(), semaphore.tenants[0].1.used), ("acme", 2));
        // The id is remembered, so this adds nothing.
        client.stock().add([(key("item"), 10)]).id(key("delivery")).await.unwrap();
        let level = client.stock().get(key("item")).await.unwrap();
        assert_eq!((level.available, level.reserved), (5, 3));
        let sold = client.stock().reservation(key("sold")).await.unwrap();
        assert_eq!(sold.state, ReservationState::Confirmed);
    }
}

#[tokio::test]
async fn the_data_directory_and_the_backup_of_every_format_open_whole() {
    let formats: Vec<_> = fs::read_dir(FIXTURES).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!formats.is_empty());
    for format in formats {
        let root = tempfile::tempdir().unwrap();
        let copied =
            Command::new("cp").arg("-r").arg(format.join("data")).arg(root.path()).status();
        assert!(copied.unwrap().success());
        let mut recovery = Recovery::new(root.path().join("restored"));
        recovery.pause = Some(Duration::ZERO);
        recovery.restore(1, fs::File::open(format.join("backup")).unwrap()).unwrap();
        for dir in [root.path().join("data"), recovery.dir] {
            has_the_fixtures_state(&start(&dir).await.client()).await;
        }
    }
}
