//! Holds tenants to their settings and to their port's limits, during one claim.

use std::collections::HashMap;
use std::time::Duration;

use diesel::QueryResult;

use crate::job::{QueueName, TenantLimits, TenantName, TenantThrottle};
use crate::model::Turn;
use crate::store::conn::Conn;
use crate::store::rows::tenants;
use crate::time::DbTime;

/// Decides how many of each tenant's jobs a claim may take from one queue.
pub(crate) struct TenantGate<'a> {
    queue: &'a QueueName,
    /// What the queue's port gives each tenant. Limits need a port, whose row keeps other claims out meanwhile.
    usual: Option<TenantLimits>,
    in_flight: HashMap<TenantName, usize>,
    now: DbTime,
    /// One for each turn that has been looked up, in that order.
    throttles: Vec<TenantThrottle>,
}

impl<'a> TenantGate<'a> {
    pub fn without_port(queue: &'a QueueName) -> Self {
        Self { queue, usual: None, in_flight: HashMap::new(), now: DbTime::default(), throttles: Vec::new() }
    }

    pub fn of_port(
        queue: &'a QueueName,
        usual: TenantLimits,
        in_flight: HashMap<TenantName, usize>,
        now: DbTime,
    ) -> Self {
        Self { queue, usual: Some(usual), in_flight, now, throttles: Vec::new() }
    }

    pub fn usual_limits(&self) -> TenantLimits {
        self.usual.unwrap_or_default()
    }

    /// Gives a claim's next turns their weights and allowances.
    pub fn look_up(&mut self, conn: &mut Conn<'_>, turns: &mut [Turn]) -> QueryResult<()> {
        let names = turns.iter().map(|turn| &turn.tenant).filter(|&tenant| *tenant != TenantName::NONE);
        let settings = match Vec::from_iter(names) {
            names if names.is_empty() => HashMap::new(),
            names => tenants::settings(conn, &names)?,
        };
        let (first, defaults) = (self.throttles.len(), Default::default());
        for turn in turns.iter_mut() {
            let settings = settings.get(&turn.tenant).unwrap_or(&defaults);
            turn.weight = settings.weight as usize;
            self.throttles.push(TenantThrottle {
                limits: self.usual.map(|usual| settings.limits_in(self.queue, usual)).unwrap_or_default(),
                is_stopped: settings.is_stopped,
                in_flight: self.in_flight.get(&turn.tenant).copied().unwrap_or(0),
                last_admitted: DbTime::default(),
            });
        }
        let throttles = &mut self.throttles[first..];
        let with_rate = turns.iter().zip(&*throttles).filter(|(_, it)| it.limits.rate_limit.is_some());
        let with_rate: Vec<_> = with_rate.map(|(turn, _)| &turn.tenant).collect();
        let admitted = tenants::last_admitted(conn, self.queue, &with_rate)?;
        for (turn, throttle) in turns.iter_mut().zip(throttles) {
            throttle.last_admitted = admitted.get(&turn.tenant).copied().unwrap_or_default();
            turn.allowed = throttle.allowance(self.now).unwrap_or(0);
        }
        Ok(())
    }

    /// Counts the jobs that the claim has locked in each turn. If limits hold back any others, it returns how soon to
    /// ask again.
    pub fn admit(
        mut self,
        conn: &mut Conn<'_>,
        turns: &[Turn],
        locked: &[usize],
    ) -> QueryResult<Option<Duration>> {
        let (mut admissions, mut waits) = (Vec::new(), Vec::new());
        for ((turn, throttle), &jobs) in turns.iter().zip(&mut self.throttles).zip(locked) {
            let expires_at = throttle.admit(jobs, self.now);
            admissions.extend(expires_at.map(|expiry| (&turn.tenant, throttle.last_admitted, expiry)));
            waits.extend(throttle.allowance(self.now).err().filter(|_| turn.is_held_back()));
        }
        tenants::record_admissions(conn, self.queue, &admissions)?;
        Ok(waits.into_iter().min())
    }
}
