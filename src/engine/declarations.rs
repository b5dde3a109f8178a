//! What an instance declares for the whole cluster as it starts.

use std::collections::BTreeMap;

use super::{Client, tasks};
use crate::config::Config;
use crate::error::Result;
use crate::job::{ListenerPort, ScheduledTask, Subscription};
use crate::timers::task;

#[derive(Default)]
pub(super) struct Declarations {
    pub tasks: Vec<ScheduledTask>,
    pub ports: Vec<ListenerPort>,
    pub subscriptions: Vec<Subscription>,
}

impl Declarations {
    /// Adds the settings' declarations, which replace those of the same name in code, and checks them all.
    pub fn under(mut self, config: &Config) -> Result<Self> {
        let mut tasks = BTreeMap::new();
        for task in
            self.tasks.into_iter().chain(config.tasks.iter().filter_map(|(name, task)| task.to_task(name)))
        {
            task.timer.job.check().and(config.scheduler(task.timer.scheduler.as_deref()))?;
            tasks.insert(task::id_of(&task.name.clone()?), task);
        }
        self.tasks = tasks.into_values().collect();
        self.ports.extend(config.ports.values().cloned());
        self.ports.iter().try_for_each(|port| port.check().map(drop))?;
        self.subscriptions.iter().try_for_each(|subscription| subscription.0.clone().map(drop))?;
        self.subscriptions.extend(config.subscriptions.values().cloned().map(Ok).map(Subscription));
        Ok(self)
    }

    /// Stores the subscriptions. That happens when the engine opens and not when it starts, because a message that is
    /// published before its subscription exists is lost.
    pub fn subscribe(&self, client: &Client) -> Result<()> {
        self.subscriptions
            .iter()
            .try_for_each(|subscription| client.store().subscribe(subscription.0.clone()?))
    }

    pub fn store(&self, client: &Client) -> Result<()> {
        if let Some(keep) = client.table_sets().config.executor.history {
            client
                .table_sets()
                .all()?
                .iter()
                .try_for_each(|tables| tables.store.declare_history(keep, true))?;
        }
        client.store().declare_ports(&self.ports)?;
        self.tasks.iter().try_for_each(|task| tasks::declare(client.table_sets(), task.clone()))
    }
}
