//! The image, built from `deploy/Dockerfile` without a registry or a compiler.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{getgid, getuid};
use tempfile::TempDir;

use crate::{TENURE, attempt, deploy, run};

pub fn docker<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments);
    command
}

/// The group that the test's files belong to.
pub fn group() -> String {
    getgid().as_raw().to_string()
}

/// An image and a folder for one test. Dropping it removes the image, and every container,
/// network and volume that has its label or is of the Compose project of its name.
pub struct Lab {
    /// The image's name, which nothing else has.
    pub name: String,
    /// Containers inherit it from the image.
    pub label: String,
    dir: TempDir,
}

impl Lab {
    pub fn new() -> Self {
        let engine = attempt(&mut docker(["version"]));
        let fault = String::from_utf8_lossy(&engine.stderr);
        assert!(engine.status.success(), "this test needs a running Docker engine: {fault}");
        let name = format!("tenure-test-{:08x}", fastrand::u32(..));
        let lab = Self { label: format!("tenure-test={name}"), name, dir: TempDir::new().unwrap() };

        // Like the default base, this has the binary's libraries and no shell.
        let libraries = run(Command::new("ldd").arg(TENURE));
        let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
        let (archive, base) = (lab.dir().join("base.tar"), format!("{}:base", lab.name));
        run(Command::new("tar").arg("-chf").arg(&archive).args(libraries));
        let label = format!("LABEL {}", lab.label);
        run(docker(["import", "--change", &label]).arg(archive).arg(&base));

        let context = lab.dir().join("context");
        fs::create_dir(&context).unwrap();
        run(Command::new("install").arg("--strip").arg(TENURE).arg(context.join("tenure")));
        let mut build = docker(["build", "--target", "prebuilt", "--tag", &lab.name]);
        for image in ["BASE_IMAGE", "BUILD_IMAGE"] {
            build.args(["--build-arg", &format!("{image}={base}")]);
        }
        run(build.arg("--file").arg(deploy("Dockerfile")).arg(context));
        lab
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Has the image write `tenure-cluster` in the folder.
    pub fn init<'a>(&self, hosts: impl IntoIterator<Item = &'a str>) {
        let user = format!("{}:{}", getuid().as_raw(), group());
        let mount = format!("{}:/out", self.dir().display());
        let mut init = docker(["run", "--rm", "--network", "none", "-u", &user, "-v", &mount]);
        run(init.args(["-w", "/out", &self.name, "init"]).args(hosts));
    }

    fn list(&self, kind: &str) -> Vec<String> {
        let labels = [self.label.clone(), format!("com.docker.compose.project={}", self.name)];
        let list = |label: String| {
            let mut list = docker([kind, "ls", "-q", "--filter", &format!("label={label}")]);
            let found = attempt(list.args((kind == "container").then_some("--all"))).stdout;
            String::from_utf8_lossy(&found).lines().map(String::from).collect::<Vec<_>>()
        };
        let mut found: Vec<_> = labels.into_iter().flat_map(list).collect();
        found.sort();
        found.dedup();
        found
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let containers = self.list("container");
        for container in containers.iter().filter(|_| std::thread::panicking()) {
            let log = attempt(&mut docker(["logs", "--tail", "20", container])).stderr;
            eprintln!("--- the end of {container}'s log\n{}", String::from_utf8_lossy(&log));
        }
        attempt(docker(["container", "rm", "--force", "--volumes"]).args(containers));
        for kind in ["network", "volume"] {
            attempt(docker([kind, "rm"]).args(self.list(kind)));
        }
        let mine = format!("label={}", self.label);
        attempt(&mut docker(["image", "prune", "--all", "--force", "--filter", &mine]));
    }
}
