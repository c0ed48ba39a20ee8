//! The figures in `/metrics`. `cluster-tests` has Prometheus itself read them.

use std::collections::BTreeMap;
use std::time::Duration;

use test_servers::Server;

use super::{builder, get, wait_in_line};
use crate::support::{cluster, wait_for};

type Samples = BTreeMap<String, f64>;

/// The samples by their names and labels, less `tenure_`.
fn scrape(node: &Server) -> Samples {
    let mut samples = Samples::new();
    for line in get(node, "/metrics").body().lines().filter(|line| !line.starts_with('#')) {
        let (series, value) = line.strip_prefix("tenure_").unwrap().rsplit_once(' ').unwrap();
        assert_eq!(samples.insert(series.into(), value.parse().unwrap()), None, "twice: {series}");
    }
    samples
}

fn wait_until(node: &Server, series: &str, value: f64) -> Samples {
    wait_for(series, || Some(scrape(node)).filter(|now| now.get(series) == Some(&value)))
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_count_what_happened_and_name_nothing_of_a_client() {
    let cluster = cluster(1);
    let node = &cluster[0];
    assert_eq!(scrape(node)[r#"refusals_total{reason="out_of_stock"}"#], 0.0);

    let client = builder(&cluster).connect().await.unwrap();
    let guard = client.lock("private-key").await.unwrap();
    let waiters = [(); 2].map(|()| wait_in_line(&client, "private-key", "private-label"));
    let _permit = client.semaphore("private-pool", 3).tenant("private-tenant", 1).await.unwrap();
    assert!(client.try_lock("private-key").await.unwrap().is_none());
    client.stock().add([("private-item", 1)]).await.unwrap();
    client.stock().reserve([("private-item", 2)]).await.unwrap_err();
    let _lapsing = client.lock("lapses").lease(Duration::from_secs(2)).detached().await.unwrap();
    wait_until(node, "waiters", 2.0);

    let now = wait_until(node, r#"expiries_total{kind="claim"}"#, 1.0);
    for (series, value) in [
        ("sessions", 1.0),
        ("holders", 2.0),
        ("longest_queue_waiters", 2.0),
        (r#"grants_total{kind="lock"}"#, 2.0),
        (r#"grants_total{kind="semaphore"}"#, 1.0),
        (r#"refusals_total{reason="blocked"}"#, 1.0),
        (r#"refusals_total{reason="out_of_stock"}"#, 1.0),
        (r#"wait_seconds_bucket{le="6.4e-05"}"#, 3.0),
        (r#"hold_seconds_bucket{le="1.048576"}"#, 0.0),
        ("hold_seconds_count", 1.0),
    ] {
        assert_eq!(now.get(series), Some(&value), "{series} in {now:#?}");
    }
    assert!((2.0..120.0).contains(&now["oldest_hold_seconds"]), "{now:#?}");
    assert!(now["commit_seconds_count"] >= 5.0 && now["sync_seconds_count"] >= 5.0, "{now:#?}");
    assert!(!get(node, "/metrics").body().contains("private"));

    guard.release().await.unwrap();
    futures_util::future::try_join_all(waiters).await.unwrap();
    let now = scrape(node);
    assert_eq!((now["waiters"], now["wait_seconds_count"]), (0.0, 5.0));
    assert_eq!(now[r#"wait_seconds_bucket{le="68719.476736"}"#], 5.0);
    assert!((2.0..240.0).contains(&now["wait_seconds_sum"]), "{now:#?}");
}

#[tokio::test]
async fn only_the_leader_counts_grants_and_reports_on_members() {
    let mut cluster = cluster(3);
    let client = builder(&cluster).connect().await.unwrap();
    let _guard = client.lock("held").await.unwrap();
    let all: Vec<_> = cluster.iter().map(|node| wait_until(node, "holders", 1.0)).collect();
    assert_eq!(all.iter().map(|it| it[r#"grants_total{kind="lock"}"#]).sum::<f64>(), 1.0);
    for samples in &all {
        assert_eq!(samples.contains_key(r#"member_up{member="1"}"#), samples["is_leader"] == 1.0);
    }

    let old = cluster.leader();
    cluster[old].kill();
    let (new, third, now) = wait_for("another leader to report on both members", || {
        let new = Some(cluster.leader()).filter(|new| *new != old)?;
        let (third, now) = (3 - old - new, scrape(&cluster[new]));
        let of = |name, index: usize| now.get(&format!(r#"{name}{{member="{}"}}"#, index + 1));
        let figures = [of("member_up", old), of("member_lag_entries", third)];
        (figures == [Some(&0.0); 2]).then_some((new, third, now))
    });
    assert!(now["leader_changes_total"] > all[new]["leader_changes_total"]);

    cluster[third].kill();
    wait_until(&cluster[new], "has_leader", 0.0);
    let now = wait_until(&cluster[new], "ready", 0.0);
    assert_eq!((now["is_leader"], now["in_service"], now["holders"]), (0.0, 1.0, 1.0));
}
