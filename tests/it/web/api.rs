//! The page's files, and the JSON behind it.

use std::path::Path;
use std::{fs, thread};

use serde_json::{Value, json};
use test_servers::Server;

use super::{builder, get, json, stock_up, wait_in_line};
use crate::support::{cluster, wait_for};

fn names(page: &Value) -> Vec<String> {
    page["keys"].as_array().unwrap().iter().map(|it| it["key"].as_str().unwrap().into()).collect()
}

/// Every page of a listing.
fn pages(node: &Server, query: &str) -> Vec<Value> {
    let mut pages = vec![json(node, &format!("/api/keys?{query}"))];
    while let Some(next) = pages.last().unwrap()["next"].as_str() {
        pages.push(json(node, &format!("/api/keys?{query}&after={next}")));
    }
    pages
}

#[test]
fn every_file_of_the_page_is_served_under_its_policy() {
    let cluster = cluster(1);
    let assets = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/server/web/assets");
    for file in fs::read_dir(assets).unwrap().map(Result::unwrap) {
        let path = format!("/assets/{}", file.file_name().display());
        let response = get(&cluster[0], path.strip_suffix("assets/index.html").unwrap_or(&path));
        assert_eq!(*response.body(), fs::read_to_string(file.path()).unwrap(), "{path}");
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
    }
}

#[tokio::test]
async fn listings_are_paged_and_a_search_reads_a_bounded_stretch() {
    let cluster = cluster(1);
    let (node, client) = (&cluster[0], builder(&cluster).connect().await.unwrap());
    stock_up(&client, 45).await;
    let _same_name = client.lock("sku-000100").await.unwrap();

    let listed = pages(node, "kind=stock&prefix=sku-0001");
    assert_eq!(listed.iter().map(|page| names(page).len()).collect::<Vec<_>>(), [50, 50]);
    let all: Vec<_> = (100..200).map(|number| format!("sku-{number:06}")).collect();
    assert_eq!(listed.iter().flat_map(names).collect::<Vec<_>>(), all);
    assert_eq!(names(&json(node, "/api/keys?kind=lock")), ["sku-000100"]);

    let searched = pages(node, "kind=stock&find=4999");
    assert_eq!(searched.iter().map(|page| &page["examined"]).collect::<Vec<_>>(), [40_000, 5000]);
    let found = [0, 1, 2, 3, 4].map(|digit| format!("sku-0{digit}4999"));
    assert_eq!(searched.iter().flat_map(names).collect::<Vec<_>>(), found);
    let singly = pages(node, "kind=stock&find=4999&limit=1");
    assert_eq!(singly.iter().flat_map(names).collect::<Vec<_>>(), found);
}

#[tokio::test]
async fn searches_past_the_limit_are_refused_until_others_end() {
    let cluster = cluster(1);
    let (node, client) = (&cluster[0], builder(&cluster).connect().await.unwrap());
    stock_up(&client, 20).await;
    let search = || get(node, "/api/keys?kind=stock&find=nowhere");
    let refusal = wait_for("five searches to meet", || {
        let replies = thread::scope(|all| [(); 8].map(|()| all.spawn(search)).map(|it| it.join()));
        replies.into_iter().map(Result::unwrap).find(|reply| reply.status() != 200)
    });
    assert_eq!(refusal.status(), 429);
    assert!(refusal.body().contains("4 other searches are running"), "{refusal:?}");
    assert_eq!(search().status(), 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_search_finds_holders_and_waiters_deep_in_a_queue() {
    let cluster = cluster(1);
    let (node, client) = (&cluster[0], builder(&cluster).connect().await.unwrap());
    let calm = client.lock("calm").label("Nightly Émile").await.unwrap();
    let _busy = client.lock("busy").await.unwrap();
    let _permit = client.semaphore("pool", 4).permits(2).tenant("acme", 3).await.unwrap();
    for place in 1..=8 {
        wait_in_line(&client, "busy", &format!("place-{place}"));
        let queued = || json(node, "/api/key?key=busy")["kinds"][0]["waiter_count"] == place;
        wait_for("a waiter to queue", || queued().then_some(()));
    }

    let find = |query: &str| names(&json(node, &format!("/api/keys?kind={query}")));
    assert_eq!(find("lock&find=nightly+%C3%A9"), ["calm"]);
    assert_eq!(find(&format!("lock&find={}", calm.token())), ["calm"]);
    assert_eq!(find(&format!("lock&find={}", std::process::id())), ["busy", "calm"]);
    assert_eq!(find("lock&find=place-8"), ["busy"]);
    assert_eq!(find("lock&waiting=true"), ["busy"]);
    assert_eq!(find("semaphore&find=acme"), ["pool"]);
    assert!(find("lock&find=place-9").is_empty());

    let tenant = &json(node, "/api/key?key=pool")["semaphore"]["tenants"][0];
    assert_eq!(json!([tenant["tenant"], tenant["used"], tenant["quota"]]), json!(["acme", 2, 3]));
    let contended = json!([{ "key": "busy", "kind": "lock", "waiters": 8 }]);
    assert_eq!(json(node, "/api/cluster")["stats"]["contended"], contended);
}

#[test]
fn a_bad_question_is_refused_with_its_cause() {
    let cluster = cluster(1);
    let long = format!("keys?kind=lock&find={}", "x".repeat(1025));
    for (question, cause) in [
        ("keys", "missing field `kind`"),
        ("keys?kind=latch", "unknown variant `latch`"),
        ("keys?kind=lock&prefx=a", "unknown field `prefx`"),
        ("keys?kind=lock&limit=0", "it takes 1 to 1000"),
        ("keys?kind=lock&limit=1001", "it takes 1 to 1000"),
        ("keys?kind=lock&after=%07", "control character"),
        (&long, "it takes 0 to 1024"),
        ("key?key=", "the key is empty"),
    ] {
        let response = get(&cluster[0], &format!("/api/{question}"));
        assert!(response.status() == 400 && response.body().contains(cause), "{response:?}");
    }
}
