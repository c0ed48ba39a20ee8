//! The web page in a real browser, worked from the keyboard alone.

use std::fs;
use std::process::Command;

use serde_json::json;
use tenure::Client;
use test_servers::{Cluster, Fleet, PATIENCE, wait_for};

use crate::browser::{Browser, ENTER, ESCAPE, RIGHT};
use crate::{TENURE, attempt, run};

async fn connect(cluster: &Cluster) -> Client {
    Client::builder(cluster.url()).ttl(PATIENCE).connect_timeout(PATIENCE).connect().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_finds_holders_queues_tenants_and_stock() {
    let cluster = Cluster::start(TENURE, 1);
    let client = connect(&cluster).await;
    let markup = "<img src=x onerror=document.title=1>&amp; #a=b&c+%41";
    let odd = client.lock(markup).label("<b>bold</b>").await.unwrap();
    let _orders = client.lock_all((0..120).map(|n| format!("order:{n:03}"))).await.unwrap();
    let _permit = client.semaphore("exports", 10).permits(2).tenant("acme", 3).await.unwrap();
    client.stock().add([("sku-1", 1500)]).await.unwrap();
    client.stock().reserve([("sku-1", 300)]).await.unwrap();
    let waiter = client.lock(markup).label("the waiter").wait_forever();
    let waiter = tokio::spawn(async move { waiter.await.unwrap() });

    let browser = Browser::open(&format!("http://{}/", cluster[0].address));
    browser.wait_to_see("#health", "Healthy");
    browser.wait_to_see("#figures", "Holders 3 Waiters 1 Sessions 1");

    // A key is text, in the page and in its links.
    browser.wait_to_see("#contended", &format!("{markup} lock 1"));
    browser.tab_to("#contended a");
    browser.press(ENTER);
    browser.wait_to_see("#detail", &format!("<b>bold</b> exclusive {}", odd.token()));
    browser.wait_to_see("#detail", "the waiter");
    assert_eq!(browser.text("#detail-title"), markup);
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main b').length"), 0);
    browser.press(ESCAPE);
    wait_for("the focus to return", || browser.has_focus("#contended a").then_some(()));

    // It is live.
    odd.release().await.unwrap();
    let _next = waiter.await.unwrap();
    browser.wait_to_see("#contended", "Nobody is waiting");
    browser.press("/");
    browser.tab_to("[name=find]");
    browser.press("THE WAIT");
    wait_for("one match", || {
        (browser.evaluate("keys.querySelectorAll('a').length") == 1).then_some(())
    });
    browser.wait_to_see("#keys", "the waiter");
    browser.press(ESCAPE);

    browser.tab_to("[name=prefix]");
    browser.press("order:");
    browser.wait_to_see("#keys tbody tr:first-child", "order:000");
    for first in ["order:050", "order:100"] {
        if !browser.has_focus("#next") {
            browser.tab_to("#next");
        }
        browser.press(ENTER);
        browser.wait_to_see("#keys tbody tr:first-child", first);
    }
    assert_eq!(
        browser.evaluate("[keys.querySelectorAll('a').length, next.ariaDisabled]"),
        json!([20, "true"])
    );

    browser.press(&format!("/{ESCAPE}"));
    browser.tab_to("[name=kind]");
    browser.press(RIGHT);
    browser.wait_to_see("#keys", "exports 2 10 0");
    browser.tab_to("#keys a");
    browser.press(ENTER);
    browser.wait_to_see("#detail", "acme 2 3 0");
    browser.go(&format!("http://{}/#kind=stock", cluster[0].address));
    browser.wait_to_see("#keys", "sku-1 1,200 300");

    // It says when it is paused, and goes on afterwards.
    browser.tab_to("#pause");
    browser.press(ENTER);
    browser.wait_to_see("header", "Paused");
    client.stock().add([("sku-1", 1)]).await.unwrap();
    browser.press(ENTER);
    browser.wait_to_see("#keys", "sku-1 1,201 300");

    // Both charts draw a line once there is work, and the legends give its values.
    let is_drawn = "['#rate path.green', '#latency path.blue'].every((line) => \
        document.querySelector(line).getAttribute('d').includes('L')) \
        && parseFloat(document.querySelector('#rate .green dd').innerText) > 0";
    wait_for("the charts", || {
        run(cluster.cli().args(["run", "tick", "--", "true"]));
        (browser.evaluate(is_drawn) == true).then_some(())
    });
    assert_eq!(browser.complaints(), json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_says_what_is_wrong_and_works_without_a_quorum() {
    let mut cluster = Cluster::start(TENURE, 3);
    let _guard =
        connect(&cluster).await.lock("kept").lease(10 * PATIENCE).detached().await.unwrap();
    let leader = cluster.leader();
    let [shown, other] = [(leader + 1) % 3, (leader + 2) % 3];
    let browser = Browser::open(&format!("http://{}/", cluster[shown].address));
    browser.wait_to_see("#members", "leader up 0");
    browser.wait_to_see("#members", &format!("{} (this one)", shown + 1));
    browser.wait_to_see("#keys", "kept");

    cluster[other].kill();
    browser.wait_to_see("#notice", &format!("does not hear from node {}", other + 1));
    cluster[leader].kill();
    browser.wait_to_see("#health", "No quorum");
    browser.go(&format!("http://{}/?afresh#key=kept", cluster[shown].address));
    browser.wait_to_see("#notice", "own copy, and may be out of date");
    browser.wait_to_see("#detail", "detached");
    assert!(!browser.text("#members").contains("leader"));

    cluster[shown].kill();
    browser.wait_to_see("#health", "No answer");
    cluster.iter_mut().for_each(|node| node.start());
    browser.wait_to_see("#health", "Healthy");
}

#[test]
fn a_viewer_signs_in_and_sees_only_its_prefixes_and_tenant() {
    let cluster = Cluster::start_secured(TENURE, 1);
    let (folder, address) = (cluster.folder(), cluster[0].address.clone());
    let identity = "issue identity shop --role viewer --prefix shop: --tenant acme --from";
    run(Command::new(TENURE).args(identity.split(' ')).arg(&folder));
    let url = cluster.url();
    let acquire = |arguments: &str| {
        let mut acquire = Command::new(TENURE);
        acquire.args(["--url", &url, "acquire", "--lease", "1h"]).args(arguments.split(' '));
        acquire
    };
    let mut waiters = Fleet::default();
    for key in ["shop:cart", "hidden:payroll"] {
        run(&mut acquire(key));
        waiters.add(key.into(), acquire(key)).start();
    }
    run(&mut acquire("shop:exports --capacity 9 --tenant acme --quota 2"));
    run(&mut acquire("shop:exports --capacity 9 --tenant hidden-rival --quota 2"));
    let as_shop = cluster.url_of(std::slice::from_ref(&address), "shop");
    wait_for("the node to know the identity", || {
        attempt(cluster.cli().args(["--url", &as_shop, "status"])).status.success().then_some(())
    });

    let secret = fs::read_to_string(folder.join("clients/shop/secret")).unwrap();
    let root = format!("https://shop:{}@{address}/", secret.trim());
    let browser = Browser::open(&format!("{root}#key=shop:exports"));
    browser.wait_to_see("#figures", "Waiters 2");
    browser.wait_to_see("#contended", "shop:cart");
    browser.wait_to_see("#keys", "shop:cart");
    browser.wait_to_see("#detail", "acme 1 2 0");
    assert!(!browser.text("body").contains("hidden"), "{}", browser.text("body"));

    // A search must not give away what a listing withholds.
    for (kind, seen) in [("semaphore", "shop:exports"), ("lock", "shop:cart")] {
        browser.go(&format!("{root}#kind={kind}"));
        browser.wait_to_see("#keys", seen);
        browser.go(&format!("{root}#kind={kind}&find=hidden"));
        browser.wait_to_see("#keys", "No key matches");
    }
    browser.go(&format!("{root}#key=hidden:payroll"));
    browser.wait_to_see("#detail", "Refused");
}
