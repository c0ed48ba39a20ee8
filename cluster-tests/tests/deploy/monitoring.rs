//! `deploy/prometheus` and `deploy/grafana`, with a real Prometheus scraping a secured cluster.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;
use test_servers::{Cluster, Fleet, free_address, wait_for};

use crate::{TENURE, agent, deploy, run, yaml};

fn read(path: &str) -> String {
    fs::read_to_string(deploy(path)).unwrap()
}

/// The metrics that `text` names. A histogram's series count as one.
fn metrics_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    (words.filter(|word| word.starts_with("tenure_")))
        .map(|name| name.trim_end_matches("_bucket"))
        .map(|name| name.trim_end_matches("_sum").trim_end_matches("_count"))
        .collect()
}

#[test]
fn every_alert_fires_when_it_should_and_is_documented() {
    run(Command::new("promtool").args(["test", "rules"]).arg(deploy("prometheus/alerts.test.yml")));
    let (tests, manual) = (read("prometheus/alerts.test.yml"), read("../docs/monitoring.md"));
    for rule in yaml("prometheus/alerts.yml")["groups"][0]["rules"].as_array().unwrap() {
        let alert = rule["alert"].as_str().unwrap();
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "no test fires {alert}");
        assert!(manual.contains(alert), "the docs lack {alert}");
    }
}

#[test]
fn promtool_finds_no_fault_in_the_metrics() {
    let cluster = Cluster::start(TENURE, 1);
    let mut scraped = agent().get(format!("http://{}/metrics", cluster[0].address)).call().unwrap();
    let (text, file) =
        (scraped.body_mut().read_to_string().unwrap(), cluster.dir().join("metrics"));
    assert!(text.contains("tenure_member_up"), "{text}");
    fs::write(&file, text).unwrap();
    run(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(file).unwrap()));
}

#[test]
fn prometheus_scrapes_all_that_the_rules_the_dashboard_and_the_docs_name() {
    let nodes = Cluster::start_secured(TENURE, 3);
    let mut settings = read("prometheus/prometheus.yml").replace("15s", "1s");
    for (node, id) in nodes.iter().zip(1..) {
        settings = settings.replace(&format!("tenure-{id}:7420"), &node.address);
    }
    let home = nodes.folder().join("clients");
    fs::write(home.join("prometheus.yml"), settings).unwrap();
    fs::copy(deploy("prometheus/alerts.yml"), home.join("alerts.yml")).unwrap();
    let (mut fleet, address) = (Fleet::default(), free_address());
    let mut prometheus = Command::new("prometheus");
    prometheus.current_dir(&home).args(["--config.file", "prometheus.yml"]);
    prometheus.args(["--storage.tsdb.path", "samples", "--web.listen-address", &address]);
    fleet.add(address.clone(), prometheus).start();

    let query = |expression: &str| {
        let request = agent().get(format!("http://{address}/api/v1/query"));
        let answer: Value =
            request.query("query", expression).call().ok()?.body_mut().read_json().ok()?;
        assert_eq!(answer["status"], "success", "{expression}: {answer}");
        answer["data"]["result"].as_array().filter(|series| !series.is_empty()).cloned()
    };
    wait_for("three ready nodes to be scraped", || query("sum(tenure_ready) == 3"));

    let dashboard: Value = serde_json::from_str(&read("grafana/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let expression = target["expr"].as_str().unwrap();
        let expression = expression.replace("$job", "tenure").replace("$__rate_interval", "1m");
        wait_for(&expression, || {
            run(nodes.cli().args(["run", "job", "--", "true"]));
            // A quantile of no observations is NaN.
            query(&expression)?.into_iter().find(|series| series["value"][1] != "NaN")
        });
    }

    // Unlike an instant query, this still has the leader's series if its last scrape was missed.
    let scraped = Value::from(query(r#"last_over_time({__name__=~"tenure_.*"}[1h])"#)).to_string();
    let scraped = metrics_in(&scraped);
    for file in ["prometheus/alerts.yml", "grafana/dashboard.json"] {
        let text = read(file);
        assert_eq!(&metrics_in(&text) - &scraped, BTreeSet::new(), "{file}");
    }
    assert_eq!(metrics_in(&read("../docs/monitoring.md")), scraped);
    for selector in read("prometheus/alerts.yml").split(['(', '[', ' ']) {
        if selector.starts_with("tenure_") {
            wait_for(selector, || query(selector.trim_end_matches(')')));
        }
    }
}
