//! The queues whose ports have told an acquisition thread to wait.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crate::job::QueueName;

#[derive(Default)]
pub(crate) struct Rests {
    /// When each rest ends, and how long it is.
    by_queue: HashMap<QueueName, (Instant, Duration)>,
    by_end: BTreeSet<(Instant, QueueName)>,
}

impl Rests {
    pub fn begin(&mut self, queue: &QueueName, length: Duration) {
        self.end(queue);
        let end = Instant::now() + length;
        self.by_queue.insert(queue.clone(), (end, length));
        self.by_end.insert((end, queue.clone()));
    }

    /// As [`Rests::begin`], unless the queue has a rest that ends sooner.
    pub fn begin_unless_shorter(&mut self, queue: &QueueName, length: Duration) {
        if self.by_queue.get(queue).is_none_or(|&(end, _)| end > Instant::now() + length) {
            self.begin(queue, length);
        }
    }

    /// Says whether the queue was resting.
    fn end(&mut self, queue: &QueueName) -> bool {
        self.by_queue.remove(queue).is_some_and(|(end, _)| self.by_end.remove(&(end, queue.clone())))
    }

    pub fn has(&self, queue: &QueueName) -> bool {
        self.by_queue.contains_key(queue)
    }

    /// Ends the rests that are over and those of these queues, and returns the queues that had one.
    pub fn end_over(&mut self, now: Instant, others: &[QueueName]) -> Vec<QueueName> {
        let over = self.by_end.iter().take_while(|(end, _)| *end <= now).map(|(_, queue)| queue);
        let mut queues: Vec<_> = over.chain(others).cloned().collect();
        queues.retain(|queue| self.end(queue));
        queues
    }

    pub fn next_end(&self) -> Option<Instant> {
        self.by_end.first().map(|&(end, _)| end)
    }

    /// Each resting queue, with the length of its rest.
    #[cfg(feature = "test-kit")]
    pub fn all(&self) -> impl Iterator<Item = (&QueueName, Duration)> {
        self.by_queue.iter().map(|(queue, &(_, length))| (queue, length))
    }
}
