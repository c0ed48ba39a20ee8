//! `tenure member`: adds and removes nodes, and moves the leadership, while the cluster serves.

use serde_json::json;

use super::context::Context;
use super::failure::Outcome;
use super::output::progress;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take in a node that was started with --join, and wait until it votes
    Add {
        /// The id that it was started with
        id: u64,
        /// Where its peers reach it
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Remove a node, unless that would lose the quorum
    Remove {
        /// Its id
        id: u64,
    },
    /// Make a node the leader
    Lead {
        /// Its id
        id: u64,
    },
}

pub async fn run(command: Command, context: &Context) -> Outcome {
    let client = context.reader().await?;
    let (id, outcome) = match command {
        Command::Add { id, address } => {
            let bar = progress("catching up; entries behind:", None);
            let show = |member: &tenure::model::Member| match member.lag {
                _ if !member.reachable => bar.set_prefix("waiting for the node to answer"),
                Some(lag) => {
                    bar.set_prefix("catching up; entries behind:");
                    bar.set_position(lag);
                }
                None => bar.tick(),
            };
            client.add_member(id, address, show).await?;
            (id, "has caught up, and votes. Add it to every node's --peers, or give them --join.")
        }
        Command::Remove { id } => {
            client.remove_member(id).await?;
            (id, "is no longer a member. Stop it, and take it out of clients' URLs and --peers.")
        }
        Command::Lead { id } => {
            client.lead(id).await?;
            (id, "leads.")
        }
    };
    context.output.result(json!({ "id": id }), format!("Node {id} {outcome}"))?;
    Ok(0)
}
