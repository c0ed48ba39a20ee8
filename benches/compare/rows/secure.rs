//! What TLS and authentication cost.

use anyhow::Result;
use test_servers::Cluster;

use super::FULL_LOAD;
use crate::figure::Bound::AtLeast;
use crate::figure::{Figure, Unit};
use crate::lab::Lab;
use crate::systems::{Deployment, Keys, Load, Recipe, System, TENURE_BINARY};

const PLAIN: &str = "plain";
/// Mutual TLS between the nodes, and TLS and a secret from each client.
const SECURED: &str = "TLS and authentication";

pub async fn run(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let plain = lab.start(System::Tenure);
    let secured = Deployment::Tenure(Cluster::start_secured(TENURE_BINARY, 3));
    secured.wait_until_whole();
    let title = "1,024 workers on distinct keys, plain and secured";
    let mut figure = Figure::new("secure", title, Unit::CyclesPerS);
    let load = Load::new(lab.options.scaled(FULL_LOAD), Keys::Own);
    for _ in 0..lab.options.repeats {
        for (name, servers) in [(PLAIN, &plain), (SECURED, &secured)] {
            let turn = lab.turn(&mut figure, name, servers, Recipe::Usual, load).await?;
            figure.record(name, turn.cycles_per_s);
        }
    }
    figure.compare(SECURED, AtLeast(0.85), &[PLAIN]);
    Ok(vec![figure])
}
