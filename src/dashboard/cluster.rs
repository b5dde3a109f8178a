//! The pages about the whole cluster: the overview, the ports and the instances.

use std::time::Duration;

use askama::Template;
use axum::response::Response;

use super::chart::{self, Chart};
use super::visit::{Visit, render};
use crate::{Count, InstanceInfo, PortInfo, PortState, Result, Status};

const BARS: usize = 60;
/// The time ranges that the charts offer, each with the seconds that one bar covers.
const TIME_RANGES: [(&str, u64); 3] = [("10 min", 10), ("1 h", 60), ("24 h", 1440)];

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    visit: &'a Visit,
    status: Status,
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
}

pub(super) fn overview(visit: &Visit) -> Result<Response> {
    let (reach, seconds) =
        TIME_RANGES.into_iter().find(|(name, _)| *name == visit.text("reach")).unwrap_or(TIME_RANGES[0]);
    let length = Duration::from_secs(seconds);
    let charts = chart::charts(&visit.client().activity(length, BARS)?, length, visit.now);
    render(Overview { visit, status: visit.client().status()?, charts, reach })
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
    render(Instances { visit, instances: visit.client().instances()? })
}
