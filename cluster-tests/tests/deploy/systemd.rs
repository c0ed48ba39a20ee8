//! `deploy/systemd`, as `systemd-analyze` judges it.

use std::fs;
use std::process::Command;

use crate::{TENURE, attempt, deploy, run};

#[test]
fn the_units_are_valid_and_the_node_is_confined() {
    let dir = tempfile::tempdir().unwrap();
    let units = ["tenure.service", "tenure-backup.service", "tenure-backup.timer"].map(|name| {
        // `verify` wants the program to exist.
        let unit = fs::read_to_string(deploy("systemd").join(name)).unwrap();
        fs::write(dir.path().join(name), unit.replace("/usr/local/bin/tenure", TENURE)).unwrap();
        dir.path().join(name)
    });
    // It only warns of a setting that it does not know. It also speaks of the machine's own units.
    let verified = attempt(Command::new("systemd-analyze").arg("verify").args(&units));
    let warnings = String::from_utf8_lossy(&verified.stderr);
    assert!(verified.status.success() && !warnings.contains("tenure"), "{warnings}");

    let exposure = ["security", "--offline=true", "--threshold=20"];
    run(Command::new("systemd-analyze").args(exposure).arg(&units[0]));
}

#[test]
fn the_installer_refuses_a_folder_that_is_no_nodes() {
    let dir = tempfile::tempdir().unwrap();
    let refused = attempt(Command::new(deploy("systemd/install")).arg(TENURE).arg(dir.path()));
    let why = String::from_utf8_lossy(&refused.stderr);
    assert!(refused.status.code() == Some(2) && why.contains("not a node's folder"), "{why}");
}
