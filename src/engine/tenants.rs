//! Tenants, as an operator sees and sets them.

use super::Client;
use crate::error::{Error, Result};
use crate::job::{TenantLimits, TenantName, TenantSettings};
use crate::model::TenantInfo;

const HIGHEST_WEIGHT: u32 = 1000;

/// The tenants. [`Client::tenants`] gives it.
///
/// A tenant needs no declaration, so any name can be asked about or changed. A change outlasts restarts, and running
/// instances follow it from their next claim.
pub struct Tenants<'a>(pub(super) &'a Client);

impl Tenants<'_> {
    /// Up to `limit` tenants that have unfinished jobs, those with the most ready jobs first, and then up to as many
    /// others that have settings. In a large table the counts are estimates, and small tenants may be missing.
    pub fn list(&self, limit: u32) -> Result<Vec<TenantInfo>> {
        self.0.store().tenants(limit as usize)
    }

    /// One tenant. Counting its jobs stops at 100,000 in each of the table's states.
    pub fn get(&self, tenant: &str) -> Result<TenantInfo> {
        self.0.store().tenant(tenant.parse()?)
    }

    /// Gives it this many jobs in its turn, from 1 to 1000, for each that a tenant with the default of 1 gets.
    pub fn set_weight(&self, tenant: &str, weight: u32) -> Result<()> {
        if !(1..=HIGHEST_WEIGHT).contains(&weight) {
            return Err(Error::Invalid(format!("the weight {weight} is not from 1 to {HIGHEST_WEIGHT}")));
        }
        self.edit(tenant, "given another weight", move |settings| settings.weight = weight)
    }

    /// Gives it other limits in a port's queue. Where one is `None`, the port's limit for each tenant applies.
    pub fn set_limits(&self, tenant: &str, port: &str, limits: TenantLimits) -> Result<()> {
        let queue = limits.check().and_then(|()| self.0.ports().queue_of(port))?;
        self.edit(tenant, "given other limits", move |settings| {
            settings.limits.insert(queue.clone(), limits);
            settings.limits.retain(|_, limits| !limits.is_empty());
        })
    }

    /// Has none of its jobs start, in any queue. Those in flight go on, and new ones are stored.
    pub fn stop(&self, tenant: &str) -> Result<()> {
        self.edit(tenant, "stopped", |settings| settings.is_stopped = true)
    }

    /// Lets its jobs start again.
    pub fn start(&self, tenant: &str) -> Result<()> {
        self.edit(tenant, "started", |settings| settings.is_stopped = false)
    }

    /// Takes back all that has been set for it, which also starts it.
    pub fn reset(&self, tenant: &str) -> Result<()> {
        self.edit(tenant, "reset", |settings| *settings = TenantSettings::default())
    }

    fn edit(
        &self,
        tenant: &str,
        action: &str,
        edit: impl Fn(&mut TenantSettings) + Send + 'static,
    ) -> Result<()> {
        self.0.store().edit_tenant(tenant.parse::<TenantName>()?, edit)?;
        log::info!("the tenant {tenant} was {action}");
        self.0.announce_new_limits();
        Ok(())
    }
}
