//! `tenure serve`: one node, until it is told to stop or cannot go on.

use std::path::PathBuf;

use libc::{SIGINT, SIGQUIT, SIGTERM};
use tenure::Node;

use super::context::Context;
use super::failure::{Failure, Outcome, UNAVAILABLE, USAGE, signalled};
use super::process::Signals;

#[derive(clap::Args)]
pub struct Args {
    /// This node's id among its peers [env: TENURE_ID] [default: 1]
    #[arg(long, value_name = "N")]
    id: Option<String>,
    /// Where to listen [env: TENURE_LISTEN] [default: its address in --peers, or 127.0.0.1:7420]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The data directory [env: TENURE_DIR] [default: tenure-data]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Every founding member, this one included, the same on each [env: TENURE_PEERS]
    #[arg(long, value_name = "1=HOST:PORT,2=…")]
    peers: Option<String>,
    /// Where others reach this node [env: TENURE_ADVERTISE] [default: its address in --peers, or --listen]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Never found a cluster: if empty, wait for `tenure member add` [env: TENURE_JOIN]
    #[arg(long)]
    join: bool,
    /// Listen off loopback without TLS and authentication [env: TENURE_INSECURE]
    #[arg(long)]
    insecure: bool,
    /// How to write the logs [env: TENURE_LOG_FORMAT] [default: text]
    #[arg(long, value_name = "text|json")]
    log_format: Option<String>,
}

pub async fn run(args: Args, context: &mut Context) -> Outcome {
    context.flag("log_format", args.log_format.as_deref())?;
    super::start_logging("warn,openraft=off,tenure=info", context.config.json_logs)?;
    match serve(args, context).await {
        // The last line is the one that a collector must not fail to read.
        Err(ref failure @ (Failure::Tenure(ref error) | Failure::WithCode(ref error, _)))
            if context.config.json_logs && tracing::enabled!(tracing::Level::ERROR) =>
        {
            tracing::error!(kind = error.label(), "{error}");
            Ok(failure.code())
        }
        outcome => outcome,
    }
}

async fn serve(args: Args, context: &mut Context) -> Outcome {
    context.flag("id", args.id.as_deref())?;
    context.flag("listen", args.listen.as_deref())?;
    context.flag("peers", args.peers.as_deref())?;
    context.flag("advertise", args.advertise.as_deref())?;
    context.config.join |= args.join;
    context.config.dir = args.dir.or(context.config.dir.take());
    context.config.insecure |= args.insecure;

    let mut signals = Signals::catch()?;
    let node = Node::start(context.config.node()?).await;
    // What keeps a node from starting is its port, its directory or its settings.
    let node = node.map_err(|error| Failure::WithCode(error, USAGE))?;
    tokio::select! {
        result = node.stopped() => return exit(result),
        _ = told_to_stop(&mut signals) => tracing::info!("shutting down"),
    }
    tokio::select! {
        result = node.shutdown() => exit(result),
        // Whatever was acknowledged is on disk, so an impatient second signal loses nothing.
        number = told_to_stop(&mut signals) => std::process::exit(signalled(number).into()),
    }
}

fn exit(stopped: tenure::Result<()>) -> Outcome {
    stopped.map(|()| 0).map_err(|error| Failure::WithCode(error, UNAVAILABLE))
}

/// Log rotators and service managers send HUP and USR1 to daemons, and do not mean "stop".
async fn told_to_stop(signals: &mut Signals) -> i32 {
    loop {
        if let number @ (SIGINT | SIGQUIT | SIGTERM) = signals.next().await.number {
            return number;
        }
    }
}
