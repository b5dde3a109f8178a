//! What a tenant is allowed, and whether that admits its jobs, as a pure decision.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::throttle::{BURST, FULL_RECHECK};
use super::{QueueName, Rate};
use crate::error::{Error, Result};
use crate::time::{DbTime, LONGEST_DELAY};

/// What one tenant may have of a port's queue, in the whole cluster. The default is no limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TenantLimits {
    /// The most jobs in flight.
    pub max_sessions: Option<u32>,
    /// The most jobs admitted over time.
    pub rate_limit: Option<Rate>,
}

/// What operators have set for one tenant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TenantSettings {
    /// How many jobs it gets in its turn, for each that a tenant with the default weight of 1 gets.
    pub weight: u32,
    /// Whether none of its jobs may start.
    pub is_stopped: bool,
    /// By queue, the limits that it has in place of the port's. One that is `None` here is the port's.
    pub limits: BTreeMap<QueueName, TenantLimits>,
}

impl TenantLimits {
    /// Sets the most jobs in flight.
    #[must_use]
    pub fn max_sessions(self, jobs: u32) -> Self {
        Self { max_sessions: Some(jobs), ..self }
    }

    /// Sets the rate.
    #[must_use]
    pub fn rate_limit(self, rate: Rate) -> Self {
        Self { rate_limit: Some(rate), ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.max_sessions {
            Some(0) => Err(Error::Invalid("a tenant's limit on sessions must be 1 or more".to_owned())),
            _ => Ok(()),
        }
    }
}

impl Default for TenantSettings {
    fn default() -> Self {
        Self { weight: 1, is_stopped: false, limits: BTreeMap::new() }
    }
}

impl TenantSettings {
    /// The limits that bind the tenant in a queue whose port gives each tenant these.
    #[must_use]
    pub fn limits_in(&self, queue: &QueueName, usual: TenantLimits) -> TenantLimits {
        let own = self.limits.get(queue).copied().unwrap_or_default();
        TenantLimits {
            max_sessions: own.max_sessions.or(usual.max_sessions),
            rate_limit: own.rate_limit.or(usual.rate_limit),
        }
    }
}

/// Where one tenant stands against its limits in one queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TenantThrottle {
    pub limits: TenantLimits,
    pub is_stopped: bool,
    pub in_flight: usize,
    /// The time that its rate counts its latest job at. The next job's time is not kept, so that a new rate applies at
    /// once.
    pub last_admitted: DbTime,
}

impl TenantThrottle {
    /// How many of its jobs may be admitted now, or else how long to wait before asking again.
    pub fn allowance(&self, now: DbTime) -> Result<usize, Duration> {
        let by_sessions = match self.limits.max_sessions.map(|most| most as usize) {
            // Starting a tenant wakes the instances, so they need not ask.
            _ if self.is_stopped => return Err(LONGEST_DELAY),
            Some(most) if self.in_flight >= most => return Err(FULL_RECHECK),
            most => most.map_or(usize::MAX, |most| most - self.in_flight),
        };
        let Some(rate) = self.limits.rate_limit else { return Ok(by_sessions) };
        Ok(by_sessions.min(rate.allowance(&mut self.next_by(rate), now)?))
    }

    /// Counts jobs that [`Self::allowance`] has allowed. With a rate, it returns until when `last_admitted` matters.
    pub fn admit(&mut self, jobs: usize, now: DbTime) -> Option<DbTime> {
        self.in_flight += jobs;
        let rate = self.limits.rate_limit.filter(|_| jobs > 0)?;
        let mut first = self.next_by(rate);
        rate.allowance(&mut first, now).ok()?;
        self.last_admitted = DbTime(first.0 + rate.spacing() * (jobs as i64 - 1));
        Some(self.next_by(rate) + BURST)
    }

    fn next_by(&self, rate: Rate) -> DbTime {
        match self.last_admitted {
            DbTime(0) => DbTime(0),
            last => DbTime(last.0 + rate.spacing()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        /// The store forgets a tenant as soon as it may, which must not let a job through early.
        #[test]
        fn a_rate_holds_in_every_window_and_wastes_no_time(
            rate in 1..2000_u32,
            gaps in prop::collection::vec(0..300_i64, 1..60),
        ) {
            let limits = TenantLimits::default().rate_limit(format!("{rate}/s").parse().unwrap());
            let (mut throttle, mut kept_until) = (TenantThrottle { limits, ..Default::default() }, DbTime(0));
            let (mut now, mut admitted) = (DbTime(1_000_000_000), Vec::new());
            for gap in gaps {
                now.0 += gap * 1000;
                if kept_until < now {
                    throttle.last_admitted = DbTime(0);
                }
                let jobs = throttle.allowance(now).unwrap_or(0);
                kept_until = throttle.admit(jobs, now).unwrap_or(kept_until);
                let wait = throttle.allowance(now).unwrap_err();
                prop_assert!(wait <= Duration::from_micros(1_000_000_u64.div_ceil(rate.into())) && throttle.allowance(now + wait).is_ok());
                admitted.push((now.0, jobs));
            }
            for &(start, _) in &admitted {
                let in_window = admitted.iter().filter(|(at, _)| (start..start + 1_000_000).contains(at));
                prop_assert!(in_window.map(|&(_, jobs)| jobs as f64).sum::<f64>() <= f64::from(rate) * 1.02 + 1.0);
            }
        }
    }
}
