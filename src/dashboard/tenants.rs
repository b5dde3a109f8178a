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
    let mut page = Tenants { visit, tenants: Vec::new(), has_more: false, ports: client.ports().list()? };
    match visit.text("by") {
        "wait" => tenants.sort_by_key(|it| (it.jobs.ready_since.is_none(), it.jobs.ready_since)),
        "held" => tenants.retain(|it| {
            it.settings.is_stopped
                || !it.in_flight.is_empty() && page.limits(it).iter().any(Limit::is_reached)
        }),
        _ => {}
    }
    page.has_more = cut_to(&mut tenants, PAGE);
    render(Tenants { tenants, ..page })
}

pub(super) fn act(visit: &Visit) -> Result<Response> {
    let (tenants, name) = (visit.client().tenants(), visit.text("tenant"));
    match visit.text("action") {
        "stop" => tenants.stop(name),
        "start" => tenants.start(name),
        "limit" => set_limits(visit, name),
        _ => Err(visit.unknown_action()),
    }?;
    visit.done(1)
}

/// An empty field takes back a limit only if the form showed that limit. Otherwise adding a rate would lift a cap unseen.
fn set_limits(visit: &Visit, tenant: &str) -> Result<()> {
    let (client, port) = (visit.client(), visit.required::<String>("port")?);
    let (queue, own) =
        (client.ports().get(&port)?.map(|it| it.destination), client.tenants().get(tenant)?.settings.limits);
    let unseen = queue.and_then(|queue| own.get(&queue).copied()).filter(|_| !visit.has_field("shown"));
    let mut limits = unseen.unwrap_or_default();
    limits.max_sessions = visit.optional("sessions")?.or(limits.max_sessions);
    limits.rate_limit = visit.optional("rate")?.or(limits.rate_limit);
    client.tenants().set_limits(tenant, &port, limits)
}

impl Tenants<'_> {
    /// A form for each port in which the tenant has limits of its own, and an empty one if there is another port.
    fn forms(&self, tenant: &TenantInfo) -> Vec<(Option<&PortInfo>, TenantLimits)> {
        let own = |port: &PortInfo| tenant.settings.limits.get(&port.destination).copied();
        let mut forms: Vec<_> = self.ports.iter().filter_map(|port| Some((Some(port), own(port)?))).collect();
        forms.extend((forms.len() < self.ports.len()).then(|| (None, TenantLimits::default())));
        forms
    }

    fn has_unknown_waits(&self) -> bool {
        self.tenants.iter().any(|it| it.jobs.ready > 0 && it.jobs.ready_since.is_none())
    }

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
