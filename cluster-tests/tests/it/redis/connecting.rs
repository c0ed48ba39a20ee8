//! URLs, logins, TLS, and the servers that are refused.

use tenure::ErrorKind::{self, Denied, Invalid, Unavailable, Unsupported};
use test_servers::{free_address, redis};

use super::*;

const SECRET: &str = "hunter2";

async fn assert_refused(url: &str, kind: ErrorKind, cause: &str) {
    let error = refusal(url).await;
    assert!(error.kind() == kind && error.to_string().contains(cause), "{url}: {error:?}");
    assert!(!format!("{error:?}").contains(SECRET), "{error:?}");
}

#[tokio::test]
async fn a_bad_url_is_refused_with_its_cause() {
    for (url, kind, cause) in [
        ("redis://:hunter2@localhost?tiemout=1s", Invalid, "unknown option \"tiemout\""),
        ("redis://localhost?ca=ca.pem", Invalid, "unknown option \"ca\""),
        ("redis://localhost/first", Invalid, "must be a number"),
        ("redis://hunter2@localhost", Invalid, "no password"),
        ("redis://localhost:1,localhost:2", Invalid, "redis+sentinel://"),
        ("redis://localhost?prefix=a}b", Invalid, "hash tag"),
        ("redis://localhost?token_offset=9007199254740992", Invalid, "token_offset"),
        ("redis+sentinel://localhost?sentinel_password=hunter2", Invalid, "name the primary"),
        ("redis+cluster://localhost/1", Invalid, "only database 0"),
        ("rediss://localhost?ca=/no/such.pem", Invalid, "/no/such.pem"),
        ("redis://localhost?scripts=false&compat=redisson", Unsupported, "needs scripts"),
    ] {
        let error = builder(url).build().expect_err(url);
        assert!(error.kind() == kind && error.to_string().contains(cause), "{url}: {error:?}");
        assert!(!format!("{error:?}").contains(SECRET), "{error:?}");
    }
}

#[tokio::test]
async fn an_unreachable_server_is_named() {
    let address = free_address();
    for url in ["redis://:hunter2@{}", "redis+cluster://{}", "redis+sentinel://{}/main"] {
        assert_refused(&url.replace("{}", &address), Unavailable, &address).await;
    }
}

#[tokio::test]
async fn a_password_must_be_right_and_is_never_shown() {
    let server = redis::start(&["--requirepass", SECRET]);
    for options in ["", "?scripts=false&prefix=plain"] {
        let url = |login: &str| format!("redis://{login}{}{options}", server[0].address);
        assert_refused(&url(":hunter23@"), Denied, "refused the user name or password").await;
        assert_refused(&url(""), Denied, "password").await;
        let client = connect(&url(":hunter2@")).await;
        assert!(is_free(&client, "k").await);
        assert!(!format!("{client:?}").contains(SECRET));
    }
}

#[tokio::test]
async fn a_server_that_quotes_the_login_back_does_not_get_it_into_the_error() {
    let server = redis::start(&["--rename-command", "HELLO", ""]);
    let url = format!("redis://:{SECRET}@{}", server[0].address);
    assert_refused(&url, Unsupported, "RESP3").await;
}

#[tokio::test]
async fn the_documented_acl_rules_are_enough() {
    let manual = include_str!("../../../../docs/redis.md");
    let rules = manual.lines().find_map(|line| line.strip_prefix("ACL SETUSER app on >PASSWORD "));
    let server = redis::with_user("app", SECRET, rules.unwrap());
    let url = format!("redis://app:{SECRET}@{}", server[0].address);
    let (ann, bob) = (connect(&url).await, connect(&url).await);
    let held = ann.lock("k").await.unwrap();
    let waiter = queued(&bob, "k").await;
    held.release().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().is_held());
    assert_eq!(ann.status().await.unwrap().sessions, 2);
    assert_refused(&format!("{url}?prefix=other"), Denied, "NOPERM").await;
}

#[tokio::test]
async fn a_user_who_could_wake_no_waiter_is_refused() {
    let server = redis::with_user("app", SECRET, "~* &* +@all -publish");
    assert_refused(&format!("redis://app:{SECRET}@{}", server[0].address), Denied, "PUBLISH").await;
}

#[tokio::test]
async fn a_server_that_forbids_scripts_works_without_them() {
    let server = redis::with_user("app", SECRET, "~* &* +@all -@scripting -info");
    let url = format!("redis://app:{SECRET}@{}", server[0].address);
    assert_refused(&url, Denied, "check_server=false").await;
    assert_refused(&format!("{url}?check_server=false"), Denied, "scripts=false").await;
    let client = connect(&format!("{url}?check_server=false&scripts=false")).await;
    let _both = client.semaphore("gpu", 2).permits(2).await.unwrap();
    let third = client.semaphore("gpu", 2).wait(Duration::ZERO).await;
    assert_eq!(third.unwrap_err().kind(), ErrorKind::CapacityFull);
}

#[tokio::test]
async fn clients_with_and_without_scripts_cannot_share_a_prefix() {
    let server = redis::start(&[]);
    for (prefix, first, second) in [("a", true, false), ("b", false, true)] {
        let url = |scripts| url_of(&server, &format!("?prefix={prefix}&scripts={scripts}"));
        let _first = connect(&url(first)).await;
        assert_refused(&url(second), Invalid, "cannot share a prefix").await;
    }
}

#[tokio::test]
async fn tls_checks_both_ends() {
    let server = redis::with_tls();
    let (dir, url) = (server.dir().display(), format!("rediss://{}", server[0].address));
    let identity = format!("cert={dir}/cert.pem&key={dir}/key.pem");
    assert!(is_free(&connect(&format!("{url}?ca={dir}/ca.pem&{identity}")).await, "k").await);
    assert_refused(&format!("{url}?{identity}"), Denied, "UnknownIssuer").await;
    assert_refused(&format!("{url}?ca={dir}/ca.pem"), Unavailable, "cannot reach").await;
    assert_refused(&url_of(&server, ""), Unavailable, "rediss://").await;
}

#[tokio::test]
async fn a_server_that_may_evict_is_refused_by_its_policy() {
    let server = redis::start(&["--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru"]);
    for options in ["", "?scripts=false"] {
        assert_refused(&url_of(&server, options), Invalid, "volatile-lru").await;
    }
}

#[tokio::test]
async fn databases_and_prefixes_keep_their_keys_apart() {
    let server = redis::start(&[]);
    let mut guards = Vec::new();
    for rest in ["", "/3", "?prefix=other"] {
        let guard = connect(&url_of(&server, rest)).await.try_lock("k").await.unwrap();
        guards.push(guard.expect(rest));
    }
    assert!(!is_free(&connect(&url_of(&server, "/3")).await, "k").await);
    assert_refused(&url_of(&server, "/99"), Invalid, "database 99").await;
}

#[tokio::test]
async fn tokens_start_from_the_offset() {
    const OFFSET: u64 = 4_000_000_000_000_000;
    let server = redis::start(&[]);
    for options in ["prefix=a", "prefix=b&scripts=false"] {
        let client = connect(&url_of(&server, &format!("?{options}&token_offset={OFFSET}"))).await;
        let first = client.lock("plain").await.unwrap().token();
        let second = client.lock("labelled").label("x").await.unwrap().token();
        assert!(OFFSET < first && first < second && second < 1 << 53, "{first} {second}");
    }
}

#[tokio::test]
async fn sentinels_have_a_login_of_their_own() {
    let redis = redis::Sentinels::start(PATIENCE);
    let sentinel = &redis.sentinels[0].address;
    assert_eq!(redis::cli(sentinel, &["ACL", "SETUSER", "default", ">hunter2"]), "OK");
    let url = format!("redis+sentinel://{},{sentinel}/{}/2", free_address(), redis::SERVICE);
    assert_refused(&url, Denied, "sentinel_password").await;
    assert_refused(&format!("{url}?sentinel_password=hunter23"), Denied, "password").await;
    assert!(is_free(&connect(&format!("{url}?sentinel_password=hunter2")).await, "k").await);
}
