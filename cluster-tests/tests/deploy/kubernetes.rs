//! `deploy/kubernetes`: checked against the API's schemas, and its pods run as plain containers.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use test_servers::wait_for;

use crate::docker::{Lab, docker, group};
use crate::{agent, deploy, run, yaml};

const VALIDATOR: &str = "kubernetes-validate==1.37.0";

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn the_manifests_fit_the_schemas() {
    let tools = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kubernetes-validate");
    run(Command::new("python3").args(["-m", "venv"]).arg(&tools));
    run(Command::new(tools.join("bin/pip")).args(["install", "--quiet", VALIDATOR]));
    let kustomization = yaml("kubernetes/kustomization.yaml");
    let files: Vec<_> = each(&kustomization["resources"]).map(text).collect();
    let mut validate = Command::new(tools.join("bin/kubernetes-validate"));
    let report = run(validate.arg("--strict").args(&files).current_dir(deploy("kubernetes")));
    assert_eq!(report.matches(" passed ").count(), files.len(), "{report}");
}

#[test]
fn the_service_and_the_budget_select_the_pods() {
    let [set, service, budget] = ["stateful-set", "service", "disruption-budget"]
        .map(|name| yaml(&format!("kubernetes/{name}.yaml")));
    let labels = &set["spec"]["template"]["metadata"]["labels"];
    assert!(labels.is_object());
    assert_eq!(service["spec"]["selector"], *labels);
    assert_eq!(budget["spec"]["selector"]["matchLabels"], *labels);
    assert_eq!(set["spec"]["serviceName"], service["metadata"]["name"]);
    // Without either of these, the cluster would never form.
    assert_eq!(service["spec"]["publishNotReadyAddresses"], true);
    assert_eq!(set["spec"]["podManagementPolicy"], "Parallel");
}

/// A container's variables, as the kubelet gives them to the pod with `ordinal`.
fn environment(container: &Value, ordinal: u64) -> Vec<(&str, String)> {
    let mut variables: Vec<(&str, String)> = Vec::new();
    for variable in each(&container["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("metadata.labels['apps.kubernetes.io/pod-index']") => ordinal.to_string(),
            _ => variables.iter().fold(text(&variable["value"]).into(), |so_far: String, known| {
                so_far.replace(&format!("$({})", known.0), &known.1)
            }),
        };
        variables.push((text(&variable["name"]), value));
    }
    variables
}

#[test]
fn the_pods_form_a_cluster_from_their_ordinals_and_the_secret() {
    let [set, kustomization] =
        ["stateful-set", "kustomization"].map(|name| yaml(&format!("kubernetes/{name}.yaml")));
    let (spec, pod) = (&set["spec"], &set["spec"]["template"]["spec"]);
    let (container, secret) = (&pod["containers"][0], &kustomization["secretGenerator"][0]);
    let [name, service, namespace] =
        [&set["metadata"]["name"], &spec["serviceName"], &kustomization["namespace"]].map(text);
    let ordinals = spec["ordinals"]["start"].as_u64().unwrap()..;
    let pods: Vec<_> = (ordinals.take(spec["replicas"].as_u64().unwrap() as usize))
        .map(|ordinal| (ordinal, format!("{name}-{ordinal}.{service}.{namespace}.svc")))
        .collect();

    let lab = Lab::new();
    lab.init(pods.iter().map(|(_, host)| host.as_str()));
    assert_eq!(pod["volumes"][0]["secret"]["secretName"], secret["name"]);
    let mounted = lab.dir().join("secret");
    fs::create_dir(&mounted).unwrap();
    for entry in each(&secret["files"]).map(text) {
        let (key, file) =
            entry.split_once('=').unwrap_or((entry.rsplit('/').next().unwrap(), entry));
        fs::copy(lab.dir().join(file), mounted.join(key)).unwrap();
    }
    run(Command::new("chmod").args(["-R", "g+rX"]).arg(&mounted));

    run(&mut docker(["network", "create", "--label", &lab.label, &lab.name]));
    let [data, settings] = [0, 1].map(|index| text(&container["volumeMounts"][index]["mountPath"]));
    let port = container["ports"][0]["containerPort"].to_string();
    let start = |(ordinal, host): &(u64, String)| {
        let mut start = docker(["run", "-d", "--read-only", "--cap-drop", "ALL"]);
        // The group stands for `fsGroup`.
        start.args(["--volume", data, "--group-add", &group()]);
        start.args(["--user", &pod["securityContext"]["runAsUser"].to_string()]);
        start.args(["--network", &lab.name, "--network-alias", host]);
        start.args(["--publish", &format!("127.0.0.1::{port}")]);
        start.args(["--volume", &format!("{}:{settings}:ro", mounted.display())]);
        for (variable, value) in environment(container, *ordinal) {
            start.args(["--env", &format!("{variable}={value}")]);
        }
        run(start.arg(&lab.name).args(each(&container["args"]).map(text)))
    };
    let containers: Vec<_> = pods.iter().map(start).collect();

    for id in &containers {
        let address = run(&mut docker(["port", id, &port]));
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            let url = format!("http://{address}{}", text(&container[probe]["httpGet"]["path"]));
            wait_for(probe, || agent().get(&url).call().ok().filter(|it| it.status() == 200));
        }
    }
    let status = run(&mut docker(["exec", &containers[0], "tenure", "status"]));
    assert!(pods.iter().all(|(_, host)| status.contains(host)), "{status}");
}
