//! Subscriptions to topics.

use serde::Serialize;

use super::{JobType, QueueName, SubscriptionName, TopicName};
use crate::error::Result;

/// A durable interest in a topic: each message that is published becomes a job for it.
///
/// A bad name is reported by [`EngineBuilder::open`](crate::EngineBuilder::open).
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscription(pub(crate) Result<SubscriptionInfo>);

/// A subscription as it stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SubscriptionInfo {
    /// Its identity, in which letter case does not count.
    pub name: SubscriptionName,
    /// The topic.
    pub topic: TopicName,
    /// Where its jobs go.
    pub queue: QueueName,
    /// The type of its jobs.
    pub job_type: JobType,
}

impl Subscription {
    /// Its jobs have its name as their queue and their type, unless it is given others.
    pub fn new(name: impl AsRef<str>, topic: impl AsRef<str>) -> Self {
        let checked = || {
            Ok(SubscriptionInfo {
                name: name.as_ref().parse()?,
                topic: topic.as_ref().parse()?,
                queue: name.as_ref().parse()?,
                job_type: name.as_ref().parse()?,
            })
        };
        Self(checked())
    }

    /// Puts its jobs in this queue.
    pub fn queue(self, queue: impl AsRef<str>) -> Self {
        Self(self.0.and_then(|info| Ok(SubscriptionInfo { queue: queue.as_ref().parse()?, ..info })))
    }

    /// Gives its jobs this type.
    pub fn job_type(self, job_type: impl AsRef<str>) -> Self {
        Self(self.0.and_then(|info| Ok(SubscriptionInfo { job_type: job_type.as_ref().parse()?, ..info })))
    }
}
