//! The command line: its grammar, and the way from arguments to an exit code. Each command has a file.

mod acquire;
mod backup;
mod bench;
mod check;
mod claim;
mod completions;
mod context;
mod dev;
mod extend;
mod failure;
mod inherited;
mod init;
mod list;
mod member;
mod output;
mod parse;
mod process;
mod ready;
mod recover;
mod release;
mod revoke;
mod run;
mod semaphore;
mod serve;
mod show;
mod status;
mod stock;
mod view;
mod watch;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use serde_json::json;
use tenure::{Config, Error};
use tracing_subscriber::EnvFilter;

use self::context::Context;
use self::failure::{Failure, Outcome};
use self::output::Output;

const AFTER_HELP: &str = "\
Durations read 500ms, 30s or 5m; a bare number is seconds.

Exit codes: 75 not acquired or out of stock, 76 lost, expired or not held, 69 unavailable,
77 denied, 2 bad usage or input. `run` and `dev -- CMD` otherwise exit as CMD did.";

/// Fair locks with fencing tokens, semaphores and stock, on a small Raft cluster
#[derive(Parser)]
#[command(name = "tenure", version, after_help = AFTER_HELP)]
struct Cli {
    /// The provider [env: TENURE_URL] [default: tenure://127.0.0.1:7420]
    #[arg(long, global = true, help_heading = "Global options")]
    url: Option<String>,
    /// A TOML or YAML file of settings [env: TENURE_CONFIG]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    config: Option<PathBuf>,
    /// Print results and errors as JSON (not for run, dev and serve)
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a local cluster to try things on, or for the length of one command
    Dev(dev::Args),
    /// Write the certificates, settings and first credentials of a secured cluster
    Init(init::Args),
    /// Add a node or an identity to what init wrote, or renew a certificate
    #[command(subcommand)]
    Issue(init::Issue),
    /// Run one node
    Serve(serve::Args),
    /// Run a command while holding locks or permits
    Run(run::Args),
    /// Take locks or permits that outlive this process, and print their handle
    Acquire(acquire::Args),
    /// Give an acquired claim more time
    Extend(extend::Args),
    /// Give an acquired claim up
    Release(release::Args),
    /// Exit 0 if a token's claim has not ended, else 76
    Check(check::Args),
    /// List the keys in use, with their holders and waiters
    List(list::Args),
    /// Show who holds one key and who waits for it
    Show(show::Args),
    /// Print changes to keys as they happen
    Watch(watch::Args),
    /// Tell a key's holders that they have lost it
    Revoke(revoke::Args),
    /// Set and read a semaphore's limits
    #[command(subcommand)]
    Semaphore(semaphore::Command),
    /// Count, reserve and sell stock
    #[command(subcommand)]
    Stock(stock::Command),
    /// Show the members, the leader and their lag; exit 0 only with a quorum
    Status,
    /// Exit 0 if one node votes and has caught up, else 69
    Ready(ready::Args),
    /// Add and remove nodes, or move the leadership
    #[command(subcommand)]
    Member(member::Command),
    /// Save a running cluster's state to a file
    Backup(backup::Args),
    /// Make an empty directory a new cluster of one, from a backup
    Restore(recover::RestoreArgs),
    /// Make a stopped node's directory a new cluster of one, when its peers are lost
    Recover(recover::Args),
    /// Measure lock cycles per second
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    #[command(hide = true)]
    Keep(process::keeper::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let output = Output { json: cli.json };
    // One thread is the fastest for `bench`, and children are tied to the thread that spawns them.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime
        .map_err(Failure::cannot("start the runtime"))
        .and_then(|runtime| runtime.block_on(dispatch(cli, output)));
    ExitCode::from(outcome.unwrap_or_else(|failure| {
        output.failure(&failure);
        failure.code()
    }))
}

async fn dispatch(cli: Cli, output: Output) -> Outcome {
    match cli.command {
        Command::Keep(args) => return process::keeper::run(args).await,
        Command::Completions(args) => return completions::run(args, output),
        Command::Init(args) => return init::run(args, output),
        Command::Issue(command) => return init::issue(command, output),
        Command::Dev(_) | Command::Serve(_) | Command::Run(_) if cli.json => {
            return Err(Error::invalid("run, dev and serve have no JSON; leave --json out").into());
        }
        _ => {}
    }
    let mut context = Context::new(Config::load(cli.config.as_deref())?, output);
    context.flag("url", cli.url.as_deref())?;
    // A node has a flag for its logs, and starts them itself.
    if !matches!(cli.command, Command::Serve(_)) {
        start_logging("off", context.config.json_logs)?;
    }
    let outcome = match cli.command {
        Command::Dev(args) => dev::run(args).await,
        Command::Serve(args) => serve::run(args, &mut context).await,
        Command::Run(args) => run::run(args, &mut context).await,
        Command::Acquire(args) => acquire::run(args, &mut context).await,
        Command::Extend(args) => extend::run(args, &context).await,
        Command::Release(args) => release::run(args, &context).await,
        Command::Check(args) => check::run(args, &context).await,
        Command::List(args) => list::run(args, &context).await,
        Command::Show(args) => show::run(args, &context).await,
        Command::Watch(args) => watch::run(args, &context).await,
        Command::Revoke(args) => revoke::run(args, &context).await,
        Command::Semaphore(command) => semaphore::run(command, &context).await,
        Command::Stock(command) => stock::run(command, &context).await,
        Command::Status => status::run(&context).await,
        Command::Ready(args) => ready::run(args, &context).await,
        Command::Member(command) => member::run(command, &context).await,
        Command::Backup(args) => backup::run(args, &context).await,
        Command::Restore(args) => recover::restore(args, &context),
        Command::Recover(args) => recover::recover(args, &context),
        Command::Bench(args) => bench::run(args, &context).await,
        Command::Keep(_) | Command::Completions(_) | Command::Init(_) | Command::Issue(_) => {
            unreachable!("they need no settings")
        }
    };
    context.close().await;
    outcome
}

/// Prints help, the version or a usage error. A script that asked for JSON gets the error as JSON.
fn usage(error: &clap::Error) -> ExitCode {
    let text = error.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
    // Clap quotes a bad value as it is, which must not reach a terminal as a control sequence.
    if std::env::args_os().any(|word| word.to_string_lossy().contains(char::is_control)) {
        output::note(text.trim_end());
    } else {
        let _ = error.print();
    }
    let json = std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    if error.use_stderr() {
        let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let error = view::error_json(&Error::invalid(cause));
        let _ = Output { json }.result(json!({ "error": error }), "");
    }
    ExitCode::from(error.exit_code() as u8)
}

fn start_logging(default: &str, json: bool) -> Result<(), Error> {
    let chosen = std::env::var("TENURE_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = EnvFilter::try_new(chosen.as_deref().unwrap_or(default)).map_err(|error| {
        Error::invalid(format!("TENURE_LOG: {error}; write it like debug or warn,tenure=debug"))
    })?;
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(!json && std::io::stderr().is_terminal())
        // It would report them with `eprintln!`, which panics on a closed pipe.
        .log_internal_errors(false);
    if json {
        logs.json().flatten_event(true).init()
    } else {
        logs.init()
    }
    Ok(())
}
