//! MariaDB, MySQL and PostgreSQL, each with an administrator who needs no password.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Signal, getuid};

use crate::{Fleet, free_ports, wait_for};

/// PostgreSQL refuses to run as root, so root runs it as this user and group.
const NOBODY: u32 = 65534;

/// Which server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    MariaDb,
    MySql,
    Postgres,
}

/// What a server is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It logs every statement, and does not sync.
    Testing,
    /// It has its default, durable settings.
    Measuring,
}

/// A running server.
pub struct Sql {
    kind: Kind,
    port: u16,
    fleet: Fleet,
}

impl Sql {
    /// Starts a server with a new data directory, and waits until it answers.
    pub fn start(kind: Kind, purpose: Use) -> Self {
        let mut sql = Self { kind, port: free_ports(1), fleet: Fleet::default() };
        let command = match kind {
            Kind::MariaDb | Kind::MySql => sql.mysql(purpose),
            Kind::Postgres => sql.postgres(purpose),
        };
        sql.fleet.add(format!("127.0.0.1:{}", sql.port), command).start();
        wait_for("a database to answer", || sql.ask("SELECT 1").ok());
        sql
    }

    /// Creates a database, and returns its URL.
    pub fn create_database(&self, name: &str) -> String {
        self.ask(&format!("CREATE DATABASE {name}")).unwrap();
        match self.kind {
            Kind::MariaDb | Kind::MySql => format!("mysql://root@127.0.0.1:{}/{name}", self.port),
            Kind::Postgres => format!("postgres://postgres@127.0.0.1:{}/{name}", self.port),
        }
    }

    /// The version, as the server gives it.
    pub fn version(&self) -> String {
        let version = match self.kind {
            Kind::MariaDb | Kind::MySql => self.ask("SELECT version()"),
            Kind::Postgres => self.ask("SHOW server_version"),
        };
        version.unwrap().split(['-', ' ']).next().unwrap().to_owned()
    }

    /// The statements that the server has run so far and that contain `text`, from its own log.
    pub fn statements_with(&self, text: &str) -> Vec<String> {
        // Preparing a statement is logged too, under other words.
        let (log, marks) = match self.kind {
            Kind::MariaDb | Kind::MySql => {
                let log = fs::read(self.fleet.dir().join("statements.log")).unwrap();
                (String::from_utf8_lossy(&log).into_owned(), [" Execute\t", " Query\t"])
            }
            Kind::Postgres => (self.fleet[0].log(), ["LOG:  execute ", "LOG:  statement: "]),
        };
        let ran = log.lines().filter(|line| line.contains(text));
        ran.filter(|line| marks.iter().any(|mark| line.contains(mark))).map(str::to_owned).collect()
    }

    fn mysql(&self, purpose: Use) -> Command {
        let dir = self.fleet.dir();
        let command = |program: &str| {
            let mut command = Command::new(program);
            // Debian keeps the server where an ordinary user's PATH does not look.
            command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
            command.arg("--no-defaults").arg(format!("--datadir={}", dir.join("data").display()));
            // A server that starts clears the temporary tables that it finds, whosever they are.
            command.arg(format!("--tmpdir={}", dir.display()));
            command.args(getuid().is_root().then_some("--user=root"));
            command
        };
        let mut server = if self.kind == Kind::MariaDb {
            let options = ["--auth-root-authentication-method=normal", "--skip-test-db"];
            run(command("mariadb-install-db").args(options)).unwrap();
            command("mariadbd")
        } else {
            let program =
                std::env::var("MYSQLD").expect("scripts/test sets MYSQLD to MySQL's server");
            run(command(&program).arg("--initialize-insecure")).unwrap();
            let mut server = command(&program);
            server.arg("--mysqlx=OFF").args((purpose == Use::Testing).then_some("--sync-binlog=0"));
            server
        };
        server.args(["--bind-address=127.0.0.1", &format!("--port={}", self.port)]);
        server.arg(format!("--socket={}", dir.join("socket").display()));
        server.args(["--character-set-server=utf8mb4", "--max-connections=500"]);
        if purpose == Use::Testing {
            server.args(["--innodb-flush-log-at-trx-commit=0", "--general-log"]);
            server.arg(format!("--general-log-file={}", dir.join("statements.log").display()));
        }
        server
    }

    fn postgres(&self, purpose: Use) -> Command {
        let dir = self.fleet.dir();
        let user = getuid().is_root().then_some(NOBODY);
        chown(dir, user, user).unwrap();
        let command = |program: &str| {
            let mut command = Command::new(postgres_program(program));
            command.current_dir(dir).arg("-D").arg(dir.join("data"));
            if let Some(user) = user {
                command.uid(user).gid(user);
            }
            command
        };
        let mut init = command("initdb");
        init.args(["--username=postgres", "--auth=trust", "--no-sync"]);
        run(init.args(["--encoding=UTF8", "--locale=C"])).unwrap();

        let mut server = command("postgres");
        server.args(["--listen_addresses=127.0.0.1", &format!("--port={}", self.port)]);
        server.args(["--unix_socket_directories=", "--max_connections=300"]);
        if purpose == Use::Testing {
            server.args(["--fsync=off", "--log_statement=all"]);
        }
        server
    }

    /// Runs a statement through the server's own client.
    fn ask(&self, statement: &str) -> Result<String, String> {
        let (mut client, options) = match self.kind {
            Kind::MariaDb | Kind::MySql => {
                (Command::new("mariadb"), ["--no-defaults", "--user=root", "-Ne"])
            }
            Kind::Postgres => {
                (Command::new(postgres_program("psql")), ["-X", "--username=postgres", "-Atc"])
            }
        };
        client.args(options).arg(statement);
        run(client.args(["--host=127.0.0.1", &format!("--port={}", self.port)]))
    }
}

impl Drop for Sql {
    fn drop(&mut self) {
        // Killed outright, it would leave its children and its shared memory behind.
        if let (Kind::Postgres, Some(server)) = (self.kind, self.fleet.first_mut()) {
            server.signal(Signal::QUIT);
            server.exited();
        }
    }
}

/// One of the newest PostgreSQL's programs, where Debian keeps them, or else on the PATH.
fn postgres_program(name: &str) -> PathBuf {
    let root = Path::new("/usr/lib/postgresql");
    let versions = fs::read_dir(root).into_iter().flatten().flatten();
    let versions = versions.filter(|version| version.path().join("bin/initdb").exists());
    let newest = versions.filter_map(|dir| dir.file_name().to_str()?.parse::<u32>().ok()).max();
    newest.map_or(name.into(), |version| root.join(format!("{version}/bin/{name}")))
}

/// What `command` prints, or what it complains of.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot run {:?}: {error}; scripts/test installs it", command.get_program())
    });
    let [out, err] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if output.status.success() { Ok(out.trim().to_owned()) } else { Err(out + &err) }
}
