//! The pages about the whole cluster: the overview, the ports and the instances.

use std::time::Duration;

use askama::Template;
use axum::response::Response;

use super::chart::{self, Chart};
use super::visit::{Visit, render};
use crate::{Count, InstanceInfo, PortInfo, PortState, Result, Status, WorkerInfo};

/// The most stopped ports, and the most silent instances, that the overview names.
const MOST_ALERTS: usize = 10;
const BARS: usize = 60;
/// The time ranges that the charts offer, each with the seconds that one bar covers.
const TIME_RANGES: [(&str, u64); 3] = [("10 min", 10), ("1 h", 60), ("24 h", 1440)];

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    visit: &'a Visit,
    status: Status,
    /// The ports that are stopped or paused.
    closed_ports: Vec<PortInfo>,
    silent: Vec<InstanceInfo>,
    charts: [Chart; 3],
    reach: &'static str,
}

#[derive(Template)]
#[template(path = "ports.html")]
struct Ports<'a> {
    visit: &'a Visit,
    ports: Vec<PortInfo>,
}

#[derive(Template)]
#[template(path = "instances.html")]
struct Instances<'a> {
    visit: &'a Visit,
    instances: Vec<InstanceInfo>,
    silent: Vec<InstanceInfo>,
    workers: Vec<WorkerInfo>,
}

pub(super) fn overview(visit: &Visit) -> Result<Response> {
    let (reach, seconds) =
        TIME_RANGES.into_iter().find(|(name, _)| *name == visit.text("reach")).unwrap_or(TIME_RANGES[0]);
    let (length, client) = (Duration::from_secs(seconds), visit.client());
    let (status, mut closed_ports) = (client.status()?, client.ports().list()?);
    closed_ports.retain(|port| matches!(port.state, PortState::Stopped | PortState::Paused));
    let charts = chart::charts(&client.activity(length, BARS)?, length, &status);
    render(Overview { visit, status, closed_ports, silent: client.silent_instances()?, charts, reach })
}

pub(super) fn ports(visit: &Visit) -> Result<Response> {
    render(Ports { visit, ports: visit.client().ports().list()? })
}

pub(super) fn act_on_port(visit: &Visit) -> Result<Response> {
    let (ports, name) = (visit.client().ports(), visit.required::<String>("name")?);
    match visit.text("action") {
        "stop" => ports.stop(&name),
        "start" => ports.start(&name),
        "reset" => ports.reset(&name),
        _ => Err(visit.unknown_action()),
    }?;
    visit.done(1)
}

pub(super) fn instances(visit: &Visit) -> Result<Response> {
    let (client, mut workers) = (visit.client(), visit.client().workers()?);
    workers.sort_by(|a, b| a.name.cmp(&b.name));
    render(Instances { visit, instances: client.instances()?, silent: client.silent_instances()?, workers })
}
