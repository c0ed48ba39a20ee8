//! `tenure ready`: one node's `/readyz`, for an image without curl and for rolling restarts.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde_json::json;
use tenure::Error;
use tenure::model::limits;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::context::Context;
use super::failure::Outcome;
use super::parse;

const PATIENCE: Duration = Duration::from_secs(2);
const ROUND: Duration = Duration::from_millis(100);
const ANSWER_BYTES_MAX: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// The node [default: the one that `serve` would run with these settings]
    #[arg(value_name = "HOST:PORT")]
    address: Option<String>,
    /// Keep asking for this long
    #[arg(short, long, value_name = "T", value_parser = parse::duration_in("wait", limits::WAIT))]
    wait: Option<Duration>,
}

pub async fn run(Args { address, wait }: Args, context: &Context) -> Outcome {
    let address = match address {
        Some(address) => address,
        None => from_this_host(context.config.node()?.listen),
    };
    let deadline = Instant::now() + wait.unwrap_or_default();
    loop {
        let asked = timeout(PATIENCE, ask(&address)).await;
        let obstacle = match asked.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(None) => break,
            Ok(Some(obstacle)) => obstacle,
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                let fault = format!("{address:?} is not an address; write it as HOST:PORT");
                return Err(Error::invalid(fault).into());
            }
            Err(error) => format!("it does not answer ({error})"),
        };
        if Instant::now() >= deadline {
            return Err(Error::unavailable(format!("{address} is not ready: {obstacle}")).into());
        }
        sleep(ROUND).await;
    }
    let result = json!({ "address": address, "ready": true });
    context.output.result(result, format_args!("{address} is ready"))?;
    Ok(0)
}

/// Where this host reaches what listens on `listen`.
fn from_this_host(listen: String) -> String {
    match listen.parse() {
        Ok(SocketAddr::V4(it)) if it.ip().is_unspecified() => {
            SocketAddr::from((Ipv4Addr::LOCALHOST, it.port())).to_string()
        }
        Ok(SocketAddr::V6(it)) if it.ip().is_unspecified() => {
            SocketAddr::from((Ipv6Addr::LOCALHOST, it.port())).to_string()
        }
        _ => listen,
    }
}

/// Why the node is not ready, if it is not. Even a secured node answers its probes in the clear.
async fn ask(address: &str) -> io::Result<Option<String>> {
    if address.contains('/') {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut stream = TcpStream::connect(address).await?;
    // In HTTP/1.0 the body is simply the rest of the stream.
    stream.write_all(b"GET /readyz HTTP/1.0\r\nHost: localhost\r\n\r\n").await?;
    let mut answer = Vec::new();
    stream.take(ANSWER_BYTES_MAX).read_to_end(&mut answer).await?;
    let answer = String::from_utf8_lossy(&answer);
    let body = answer.split_once("\r\n\r\n").map_or("", |(_, body)| body.trim_end());
    Ok(match body.strip_prefix("not ready: ") {
        Some(why) => Some(why.replace(char::is_control, " ")),
        None if body == "ready" => None,
        None => Some("what answers there is not a Tenure node".into()),
    })
}
