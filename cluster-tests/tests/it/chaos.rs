//! The `chaos` program, on real nodes in namespaces.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use test_servers::wait_for;

const TENURE: &str = env!("CARGO_BIN_EXE_tenure-under-test");

struct Run {
    chaos: Child,
    dir: TempDir,
}

impl Run {
    /// Starts a light run whose nodes are the shell commands in `serve`.
    fn start(serve: &str, args: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let script = dir.path().join("tenure");
        fs::write(&script, format!("#!/bin/sh\n{serve}\n")).unwrap();
        fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
        let mut chaos = Command::new(env!("CARGO_BIN_EXE_chaos"));
        chaos.arg("--tenure").arg(script).arg("--out").arg(dir.path()).env("REAL", TENURE);
        chaos.args(["--seed", "7", "--workers", "4", "--ttl", "1s"]).args(args.split(' '));
        Self { chaos: chaos.stdout(Stdio::piped()).spawn().unwrap(), dir }
    }

    /// Its exit code, what it printed, and its timeline.
    fn finish(self) -> (Option<i32>, String, String) {
        let output = self.chaos.wait_with_output().unwrap();
        let timeline = fs::read_to_string(self.dir.path().join("timeline.html")).unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap(), timeline)
    }
}

const SERVE: &str = r#"exec "$REAL" "$@""#;

#[test]
fn a_cluster_keeps_its_promises_under_a_seeded_share_of_the_faults() {
    let (code, printed, timeline) = Run::start(SERVE, "--duration 15s").finish();
    assert_eq!(code, Some(0), "{printed}");
    assert!(printed.contains("no violation"), "{printed}");
    assert!(timeline.contains("class='fault'") && timeline.contains(", token "));
}

#[test]
fn an_operator_costs_no_promise() {
    for fault in ["pass-lead", "replace-member", "restore", "recover"] {
        let (code, printed, _) =
            Run::start(SERVE, &format!("--duration 1s --faults {fault}")).finish();
        assert_eq!(code, Some(0), "{printed}");
        assert!(printed.contains(&format!(" s of {fault} (")), "{printed}");
    }
}

#[test]
fn a_partition_drops_real_packets() {
    let (code, printed, _) = Run::start(SERVE, "--duration 1s --faults isolate-leader").finish();
    assert_eq!(code, Some(0), "{printed}");
    assert!(printed.contains(" packets dropped") && !printed.contains(" 0 packets"), "{printed}");
}

#[test]
fn a_cluster_that_forgets_its_data_fails_with_the_operations_that_show_it() {
    let forgetful = format!("for dir; do :; done; rm -rf \"$dir\"\n{SERVE}");
    let (code, printed, timeline) =
        Run::start(&forgetful, "--duration 1s --faults kill-all").finish();
    assert_eq!(code, Some(1), "{printed}");
    assert!(
        printed.contains("VIOLATION of ExactlyOnce") && printed.contains("get item:"),
        "{printed}"
    );
    assert!(timeline.contains("class='violation'"));
}

#[test]
fn a_node_that_exits_by_itself_fails_the_run() {
    let (code, printed, _) = Run::start("exit 3", "--duration 1s").finish();
    assert_eq!(code, Some(1), "{printed}");
    assert!(printed.contains("ended by itself, with exit status: 3"), "{printed}");
}

/// How many processes name `path` on their command line.
fn processes_naming(path: &Path) -> usize {
    let lines = fs::read_dir("/proc").unwrap().flatten();
    let lines = lines.filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok());
    lines.filter(|line| line.contains(path.to_str().unwrap())).count()
}

#[test]
fn a_run_that_is_killed_leaves_no_process_behind() {
    let mut run = Run::start(r#""$REAL" "$@""#, "--duration 10m");
    // Itself, `unshare`, the conductor, three nodes' shells and three clients.
    wait_for("the run to start", || (processes_naming(run.dir.path()) >= 9).then_some(()));
    run.chaos.kill().unwrap();
    run.chaos.wait().unwrap();
    wait_for("its processes to end", || (processes_naming(run.dir.path()) == 0).then_some(()));
}
