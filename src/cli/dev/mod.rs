//! `tenure dev`: a local cluster of real processes, until Ctrl-C or for the length of one command.

mod nodes;

use std::ffi::OsString;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, FutureExt};
use tenure::model::Status;
use tenure::model::limits::MEMBERS_MAX;
use tenure::{Client, Config, Error};

use self::nodes::Nodes;
use super::failure::{Outcome, signalled};
use super::output::{self, cell, note, table};
use super::process::{Job, Signals};

/// How long the nodes may take to elect a leader.
const START_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=MEMBERS_MAX as i64))]
    nodes: u16,
    /// The first node's port; the others take the next ones. 0 picks free ports
    #[arg(long, default_value_t = 7420)]
    port: u16,
    /// Keep the data and logs here [default: a temporary directory, removed at the end]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Run this with TENURE_URL set, then stop and exit as it did
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> Outcome {
    let mut signals = Signals::catch()?;
    let mut nodes = Nodes::start(args.nodes, args.port, args.dir)?;
    let url = nodes.url();
    let client = Client::builder(&url).build()?;
    let status = tokio::select! {
        status = tokio::time::timeout(START_WAIT, all_up(&client)) => status.map_err(|_| {
            let waited = START_WAIT.as_secs();
            Error::unavailable(format!("no cluster formed in {waited}s\n{}", nodes.last_words()))
        })?,
        exit = nodes.next_exit() => return Err(exit?.into_failure()),
        signal = signals.next() => return Ok(signalled(signal.number)),
    };
    drop(client);

    let work = if args.command.is_empty() {
        output::print(welcome(&nodes, &status))?;
        Either::Left(signals.next().map(|_| Ok(0)))
    } else {
        // Credentials in the environment are for another cluster.
        let mut variables = Config::default().credential_variables().to_vec();
        variables.push(("TENURE_URL", url));
        let job = Job::start(&args.command, &variables, None, false)?;
        Either::Right(job.attend(&mut signals))
    };
    let mut work = pin!(work);
    loop {
        tokio::select! {
            outcome = &mut work => return outcome,
            exit = nodes.next_exit() => {
                let exit = exit?;
                note(format_args!("{exit}; restarting it in {}s", exit.rest.as_secs()));
            }
        }
    }
}

async fn all_up(client: &Client) -> Status {
    loop {
        if let Ok(status) = client.status().await
            && status.quorum
            && status.members.iter().all(|member| member.reachable)
        {
            return status;
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

fn welcome(nodes: &Nodes, status: &Status) -> String {
    let leads = |id| status.leader == Some(id);
    let members = table(
        ["NODE", "ADDRESS", "PID", "ROLE", "LOG"],
        nodes.iter().map(|node| {
            let role = if leads(node.id) { "leader" } else { "follower" };
            let log = node.log().display().to_string();
            [node.id.to_string(), node.address.to_string(), cell(node.pid()), role.into(), log]
        }),
    );
    let leader = cell(nodes.iter().find(|node| leads(node.id)).and_then(|node| node.pid()));
    let fate = match nodes.iter().count() {
        1 | 2 => "it is restarted with its locks",
        _ => "no lock is lost, and it is restarted",
    };
    // As it was typed, since under `cargo run` it is not on the PATH.
    let tenure = std::env::args_os().next().unwrap_or_default();
    let tenure = tenure.display();
    let url = nodes.url();
    let kept = if nodes.is_temporary() { "removes" } else { "keeps" };
    format!(
        "The cluster is ready.

{members}

Try this in another terminal:

  export TENURE_URL={url}
  {tenure} run demo -- sleep 60 &   # hold a lock while a command runs
  {tenure} run -w 3 demo -- date    # wait for it, and give up after 3s
  {tenure} list                     # who holds, who waits
  kill -9 {leader}   # kill the leader: {fate}
  {tenure} status
  {tenure} bench

Ctrl-C stops the cluster and {kept} its data.
"
    )
}
