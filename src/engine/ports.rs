//! Listener ports, topics and subscriptions.

use super::Client;
use crate::error::{Error, Result};
use crate::job::{
    IntoJob, JobId, ListenerPort, QueueName, SubscriptionInfo, SubscriptionName, TopicName, ValidJob,
};
use crate::model::{PortInfo, WakeTopic};
use crate::store::{PortRow, Via};
use crate::time::DbTime;

/// The listener ports. [`Client::ports`] gives it. Changing a port that does not exist gives [`Error::NotFound`].
pub struct Ports<'a>(pub(super) &'a Client);

impl Ports<'_> {
    /// Every port, with its state and statistics.
    pub fn list(&self) -> Result<Vec<PortInfo>> {
        self.0.store().ports()
    }

    /// One port.
    pub fn get(&self, name: &str) -> Result<Option<PortInfo>> {
        name.parse().map_or(Ok(None), |name| self.0.store().port(name))
    }

    /// Creates a port, or gives the one on its queue this name and these limits. Running instances follow at once or
    /// within a wait time. It stands until the port is declared again, as it is by an instance that starts with it.
    pub fn declare(&self, port: ListenerPort) -> Result<()> {
        self.0.store().declare_ports(std::slice::from_ref(&port))?;
        self.changed(port.check()?.0.as_str(), "declared");
        Ok(())
    }

    /// Has it admit no more jobs, also after restarts. Those in flight go on.
    pub fn stop(&self, name: &str) -> Result<()> {
        self.edit(name, "stopped", |port, _| port.is_stopped = true)
    }

    /// Has it admit jobs again, even if failures had paused it.
    pub fn start(&self, name: &str) -> Result<()> {
        self.edit(name, "started", |port, _| (port.is_stopped, port.throttle.failures_in_a_row) = (false, 0))
    }

    /// Sets its statistics to zero.
    pub fn reset(&self, name: &str) -> Result<()> {
        self.edit(name, "reset", |PortRow { throttle, .. }, now| {
            (throttle.total, throttle.errors, throttle.times_blocked, throttle.reset_at) = (0, 0, 0, now);
        })
    }

    /// Leaves its queue unthrottled, until an instance that declares it starts.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.0.store().remove_port(self.queue_of(name)?).map(|()| self.changed(name, "removed"))
    }

    fn edit(&self, name: &str, action: &str, edit: fn(&mut PortRow, DbTime)) -> Result<()> {
        self.0.store().edit_port(self.queue_of(name)?, edit).map(|()| self.changed(name, action))
    }

    pub(super) fn queue_of(&self, name: &str) -> Result<QueueName> {
        self.get(name)?.map(|port| port.destination).ok_or_else(|| Error::undeclared("port", name))
    }

    fn changed(&self, name: &str, action: &str) {
        log::info!("the port {name} was {action}");
        self.0.announce_new_limits();
    }
}

impl Client {
    /// Has every instance look at the jobs that limits have held back.
    pub(super) fn announce_new_limits(&self) {
        [WakeTopic::Async, WakeTopic::Timer]
            .into_iter()
            .for_each(|kind| self.table_sets().main.enqueuer.announce(&Via::Engine, kind));
    }
}

/// Topics. [`Client::topics`] commits each call by itself, and [`Within::topics`](crate::Within::topics) with the
/// caller's transaction.
pub struct Topics<'a> {
    pub(super) client: &'a Client,
    pub(super) via: Via<'a>,
}

impl Topics<'_> {
    /// Enqueues the message once for each of the topic's subscriptions, all in one commit, and returns the jobs' ids.
    ///
    /// Each job gets its subscription's type and queue, and the message's payload, priority and other options.
    pub fn publish<M>(&mut self, topic: &str, message: impl IntoJob<M>) -> Result<Vec<JobId>> {
        let (topic, message) = (topic.parse::<TopicName>()?, message.into_job().into_unnumbered()?);
        if message.has_unique_key() {
            return Err(Error::Invalid(
                "a message cannot have a unique key, because its jobs would share it".to_owned(),
            ));
        }
        let message = self.client.with_tenant(message);
        let subscriptions =
            self.subscriptions()?.into_iter().filter(|subscription| subscription.topic == topic);
        let job = |SubscriptionInfo { queue, job_type, .. }| ValidJob {
            id: JobId::generate(),
            queue,
            job_type,
            ..message.clone()
        };
        let jobs = subscriptions.map(|subscription| self.client.through_hooks(job(subscription)));
        let ids = self.client.enqueue_via(&mut self.via, jobs.collect::<Result<_>>()?)?;
        if ids.is_empty() {
            log::warn!("the topic {topic} has no subscription, so the message went nowhere");
        }
        Ok(ids)
    }

    /// Every subscription, by name.
    pub fn subscriptions(&mut self) -> Result<Vec<SubscriptionInfo>> {
        self.client.check_reach(&self.via)?;
        self.client.store().subscriptions(&mut self.via)
    }

    /// Ends a subscription, until it is declared again. Its jobs stay.
    pub fn unsubscribe(&mut self, name: &str) -> Result<()> {
        let name: SubscriptionName = name.parse()?;
        self.client.check_reach(&self.via).and(self.client.check_write(&self.via))?;
        if !self.client.store().unsubscribe(&mut self.via, &name)? {
            return Err(Error::NotFound(format!("there is no subscription named {name}")));
        }
        log::info!("the subscription {name} was removed");
        Ok(())
    }
}
