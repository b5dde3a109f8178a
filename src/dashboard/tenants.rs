//! The page about tenants.

use askama::Template;
use axum::response::Response;

use super::visit::{PAGE, Visit, cut_to, render};
use crate::{JobState, PortInfo, Result, TenantInfo, TenantLimits};

/// The longest waits are looked for among this many of the largest backlogs.
const MOST_READ: u32 = 10_000;
/// How many ports the field for a port's name suggests.
const MOST_SUGGESTED: usize = 100;

#[derive(Template)]
#[template(path = "tenants.html")]
struct Tenants<'a> {
    visit: &'a Visit,
    tenants: Vec<TenantInfo>,
    has_more: bool,
    ports: Vec<PortInfo>,
}

/// What one port allows one tenant.
struct Limit<'a> {
    port: &'a PortInfo,
    limits: TenantLimits,
    in_flight: u64,
}

pub(super) fn list(visit: &Visit) -> Result<Response> {
    let client = visit.client();
    let mut tenants = match visit.optional::<String>("name")? {
        Some(name) => vec![client.tenants().get(&name)?],
        None => client.tenants().list(MOST_READ)?,
    };
    // The sort is stable, so the largest backlog comes first among equals.
    match visit.text("by") {
        "wait" => tenants.sort_by_key(|it| (it.jobs.ready_since.is_none(), it.jobs.ready_since)),
        _ => tenants.sort_by_key(|it| !it.settings.is_stopped),
    }
    render(Tenants { visit, has_more: cut_to(&mut tenants, PAGE), tenants, ports: client.ports().list()? })
}

pub(super) fn act(visit: &Visit) -> Result<Response> {
    let (tenants, name) = (visit.client().tenants(), visit.text("tenant"));
    match visit.text("action") {
        "stop" => tenants.stop(name),
        "start" => tenants.start(name),
        "limit" => {
            let mut limits = TenantLimits::default();
            (limits.max_sessions, limits.rate_limit) = (visit.optional("sessions")?, visit.optional("rate")?);
            tenants.set_limits(name, &visit.required::<String>("port")?, limits)
        }
        _ => Err(visit.unknown_action()),
    }?;
    visit.done(1)
}

impl Tenants<'_> {
    /// The limits that were set for this tenant, and those under which it has jobs in flight.
    fn limits(&self, tenant: &TenantInfo) -> Vec<Limit<'_>> {
        let limit = |port| {
            let PortInfo { destination: queue, limits: usual, .. }: &PortInfo = port;
            let in_flight = tenant.in_flight.get(queue).copied().unwrap_or_default();
            let limits = tenant.settings.limits_in(queue, usual.per_tenant);
            let is_shown = in_flight > 0 || tenant.settings.limits.contains_key(queue);
            (is_shown && limits != TenantLimits::default()).then_some(Limit { port, limits, in_flight })
        };
        self.ports.iter().filter_map(limit).collect()
    }
}

impl Limit<'_> {
    fn is_reached(&self) -> bool {
        self.limits.max_sessions.is_some_and(|most| self.in_flight >= u64::from(most))
    }
}
