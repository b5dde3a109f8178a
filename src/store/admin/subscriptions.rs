//! Topics' durable subscriptions. Their names are stored in lower case, because settings match in any.

use crate::error::Result;
use crate::job::{JobType, QueueName, SubscriptionInfo, SubscriptionName, TopicName};
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::locks;
use crate::store::sql::{Row, values};

impl Store {
    pub fn subscribe(&self, subscription: SubscriptionInfo) -> Result<()> {
        let update = "UPDATE {subscriptions} SET topic = ?, queue = ?, job_type = ? WHERE name = ?";
        let insert = "INSERT INTO {subscriptions} (topic, queue, job_type, name) VALUES (?, ?, ?, ?)";
        self.call(Caller::Client, Access::Write, move |conn| {
            let SubscriptionInfo { name, topic, queue, job_type } = &subscription;
            let name = name.as_str().to_ascii_lowercase();
            let row = || values![topic.as_str(), queue.as_str(), job_type.as_str(), name.as_str()];
            locks::exclusively(conn, |conn| {
                if conn.execute(conn.sql(update, row()))? == 0 {
                    conn.execute(conn.sql(insert, row()))?;
                }
                Ok(())
            })
        })
    }

    pub fn unsubscribe(&self, via: &mut Via<'_>, name: &SubscriptionName) -> Result<bool> {
        let name = name.as_str().to_ascii_lowercase();
        self.run(via, Access::Write, move |conn| {
            let sql = conn.sql("DELETE FROM {subscriptions} WHERE name = ?", values![name.as_str()]);
            Ok(conn.execute(sql)? > 0)
        })
    }

    pub fn subscriptions(&self, via: &mut Via<'_>) -> Result<Vec<SubscriptionInfo>> {
        let read = |row: &dyn Row| {
            Ok(SubscriptionInfo {
                name: SubscriptionName::stored(row.text(0)),
                topic: TopicName::stored(row.text(1)),
                queue: QueueName::stored(row.text(2)),
                job_type: JobType::stored(row.text(3)),
            })
        };
        let select = "SELECT name, topic, queue, job_type FROM {subscriptions} ORDER BY name";
        self.run(via, Access::Read, move |conn| conn.rows(conn.sql(select, []), read))
    }
}
