//! The files in `deploy/`, and the web page, with the programs that they are meant for.

mod browser;
mod compose;
mod docker;
mod kubernetes;
mod monitoring;
mod page;
mod systemd;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

const TENURE: &str = env!("CARGO_BIN_EXE_tenure-under-test");

/// A file or folder of `deploy/`.
fn deploy(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(path)
}

fn yaml(path: &str) -> Value {
    let file = config::File::from(deploy(path));
    config::Config::builder().add_source(file).build().unwrap().try_deserialize().unwrap()
}

fn attempt(command: &mut Command) -> Output {
    command.output().unwrap_or_else(|error| {
        panic!("cannot run {:?}: {error}; see docs/deploy.md", command.get_program())
    })
}

/// Runs a command that must succeed, and gives its output.
#[track_caller]
fn run(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = attempt(command);
    let [stdout, stderr] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert!(status.success(), "{command:?} ended with {status}:\n{stdout}\n{stderr}");
    stdout.trim().into()
}

/// An HTTP client for servers on loopback.
fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into()
}
